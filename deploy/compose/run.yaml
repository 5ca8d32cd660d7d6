# Settings for `docker compose up`. After an edit, `docker compose restart learner` resumes with
# them. The agent and the game come from RLFLEET_AGENT and RLFLEET_ENV.
run:
  preset: fast
