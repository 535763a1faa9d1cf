"""The process behind a `Tracker`: a line of JSON in, a line of JSON out."""

from __future__ import annotations

import json
import os
import queue
import sys
import threading
from typing import Any

from tilewright_pipeline.store.files import Files
from tilewright_pipeline.tracking import connection
from tilewright_pipeline.tracking.view import View


def main(store: str, job_id: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # MLflow prints links
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(json.loads(line))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    files, view = Files(store), None
    uri = connection.public(connection.tracking_uri(files))
    run_ids: dict[str, str] = {}
    while True:
        request, complete, problem = requests.get(), False, None
        while not requests.empty():
            later = requests.get()
            request = later if later["rows"] or not request["rows"] else request | {"number": later["number"]}
        for _ in range(2 if view else 1):  # a connection that has worked may merely have gone stale
            try:
                view = view or View(*connection.connect(files), files, job_id)
                run_ids = view.run_ids
                view.open_runs()
                complete, problem = not request["rows"] or view.update(request.get("until")), None
                break
            except Exception as error:  # whatever is wrong with MLflow, the job goes on
                view, problem = None, connection.explain(uri, error)
        answer = {"number": request["number"], "complete": complete, "problem": problem}
        print(json.dumps(answer | {"run_ids": run_ids, "uri": uri}), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
