import json
import logging

from rlfleet.runtime.logs import JsonFormatter, Throttle


def record(at, line=1, level=logging.WARNING):
    fields = {"msg": "It\nbroke.", "created": at, "lineno": line, "levelno": level}
    return logging.makeLogRecord(fields | {"levelname": logging.getLevelName(level)})


def test_a_flood_is_cut_to_five_a_minute_and_counted():
    throttle = Throttle()
    assert sum(throttle.filter(record(at=i / 100)) for i in range(1000)) == 5
    assert throttle.filter(record(at=11, line=2))
    assert throttle.filter(record(at=11, level=logging.INFO))

    later = record(at=61)
    assert throttle.filter(later)
    line = JsonFormatter("actor", "actor-0").format(later)
    assert "\n" not in line
    assert json.loads(line) == {
        "time": "1970-01-01T00:01:01.000+00:00",
        "level": "warning",
        "role": "actor",
        "name": "actor-0",
        "message": "It\nbroke. (995 more like this were not logged.)",
    }
