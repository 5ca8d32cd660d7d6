"""Set a Deployment's replicas from inside the cluster. Arguments: NAMESPACE NAME REPLICAS."""

import json
import os
import ssl
import sys
import urllib.request
from pathlib import Path

namespace, name, replicas = sys.argv[1:]
account = Path("/var/run/secrets/kubernetes.io/serviceaccount")
host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

tls = ssl.create_default_context(cafile=account / "ca.crt")
# Python 3.13 asks for certificate extensions that the CAs of older clusters lack.
tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
request = urllib.request.Request(
    f"https://{server}/apis/apps/v1/namespaces/{namespace}/deployments/{name}/scale",
    method="PATCH",
    data=json.dumps({"spec": {"replicas": int(replicas)}}).encode(),
    headers={
        "Authorization": f"Bearer {(account / 'token').read_text()}",
        "Content-Type": "application/merge-patch+json",
    },
)
urllib.request.urlopen(request, context=tls, timeout=30).close()
print(f"{name} now has {replicas} replicas")
