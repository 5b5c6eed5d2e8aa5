"""Print each prompt beside its completions: python show_results.py PROMPTS.jsonl RESULTS.jsonl"""

import json
import sys
from pathlib import Path

prompts, results = (Path(name).open(encoding="utf-8") for name in sys.argv[1:3])  # noqa: SIM115

# `inferq run` keeps input order, so the two files pair up line by line.
for request, result in zip(map(json.loads, prompts), map(json.loads, results), strict=True):
    print(f"\n{request['custom_id']}: {request['body']['prompt'][-70:]!r}")
    reply = result["response"]["body"]
    if "error" in reply:
        print(f"  failed: {reply['error']['message']!r}")
    for choice in reply.get("choices", []):
        print(f"  -> {choice['text']!r}")
