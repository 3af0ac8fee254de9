"""Time and peak memory from an ONNX file to its first result, beside ONNX Runtime.

The time leaves out the imports, which are printed apart.
"""

import argparse
import os
import subprocess
import sys
import tempfile

CHILD = """
import resource, sys, time
import numpy as np
started = time.perf_counter()
import {modules}
imported = time.perf_counter()
path, x = sys.argv[1], np.zeros([*map(int, sys.argv[2].split(","))], "f4")
{run}
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
seconds = time.perf_counter() - imported
print(f"{{seconds:.2f}} s, {{peak}} MiB (imports {{imported - started:.1f}} s)")
"""
OURS = CHILD.format(
    modules="registry, registry.onnx",
    run="g = registry.onnx.load(path); registry.compile(g).run(dict.fromkeys(g._source.inputs, x))",
)
THEIRS = CHILD.format(
    modules="onnxruntime",
    run="s = onnxruntime.InferenceSession(path); s.run(None, {s.get_inputs()[0].name: x})",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="FILE.onnx for 1,3,224,224, or FILE.onnx@SHAPE")
    for word in parser.parse_args().models:
        path, _, shape = word.partition("@")
        with tempfile.TemporaryDirectory() as cache:
            env = {**os.environ, "REGISTRY_CACHE_DIR": cache}
            for label, code in ("empty cache", OURS), ("warm", OURS), ("onnxruntime", THEIRS):
                command = [sys.executable, "-c", code, path, shape or "1,3,224,224"]
                result = subprocess.check_output(command, env=env, text=True)
                print(f"{os.path.basename(word):48} {label:12} {result}", end="", flush=True)


if __name__ == "__main__":
    main()
