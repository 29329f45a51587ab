"""The real openenv client: plays [reset, actions] pairs from stdin, and prints what it saw."""

import json
import os
import sys

from openenv import GenericEnvClient

headers = {"Authorization": f"Bearer {os.environ['ETUDE_ENV_TOKEN']}"}
for reset, actions in json.load(sys.stdin):
    with GenericEnvClient(base_url=sys.argv[1], headers=headers).sync() as client:
        results = [client.reset(**reset), *map(client.step, actions)]
        print(json.dumps({"results": list(map(vars, results)), "state": client.state()}))
