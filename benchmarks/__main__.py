"""`python -m benchmarks`: check, time and tabulate."""

import argparse
import importlib
import json
import pkgutil
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import cases, report
from benchmarks.case import Case, Setup
from benchmarks.measure import measure
from layerzoo import __version__, native

FAMILIES = sorted(
    module.name for module in pkgutil.iter_modules(cases.__path__) if module.name[0] != "_"
)
DOCS = Path(__file__).resolve().parents[1] / "docs"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("families", nargs="*", help=f"of {', '.join(FAMILIES)} (default: all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--clouds", type=Path, help="an .npz file of clouds (default: generated)")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows whose 'op input' match")
    parser.add_argument("--without", nargs="*", default=[], metavar="RIVAL", help="or 'all'")
    parser.add_argument("--save", type=Path, metavar="JSON", help="keep the measurements")
    parser.add_argument("--load", type=Path, nargs="+", metavar="JSON", help="report saved ones")
    parser.add_argument("--docs", action="store_true", help="rewrite the docs' table and chart")
    return parser


def run_case(case: Case, device: torch.device, without: list[str]) -> report.Row:
    case.check()
    ours, *baselines = measure([case.ours, *case.baselines.values()], device)
    row: report.Row = {
        "op": case.op,
        "input": case.input,
        "ours": ours,
        "rivals": {},
        "baselines": dict(zip(case.baselines, baselines, strict=True)),
        "wraps": case.wraps,
    }
    for name, build in case.rivals.items():
        if name in without or "all" in without:
            continue
        try:
            row["rivals"][name] = measure([build()], device)[0]
        except Exception as error:  # a peer that is absent or fails must not cost the other rows
            print(f"left out {name}: {type(error).__name__}: {error}"[:300], file=sys.stderr)
    return row


def run(options: argparse.Namespace) -> report.Results:
    device = torch.device(options.device)
    if native.backend(device) == "reference":
        raise SystemExit(f"no native kernels for {device}; run `layerzoo doctor`")
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    results: report.Results = {
        "device_type": device.type,
        "machine": _machine(device),
        "versions": {"layerzoo": __version__, "torch": str(torch.__version__)},
        "clouds": "real" if options.clouds else "generated",
        "rows": [],
    }
    for family in options.families or FAMILIES:
        torch.manual_seed(0)
        module = importlib.import_module(f"benchmarks.cases.{family}")
        for case in module.cases(Setup(device, options.clouds)):
            if not re.search(options.only, f"{case.op} {case.input}"):
                continue
            row = run_case(case, device, options.without)
            print(report.table_line(row), file=sys.stderr, flush=True)
            results["rows"].append(row)
            results["versions"] |= _versions([name.split()[0] for name in row["rivals"]])
            if options.save:
                options.save.write_text(json.dumps(results, indent=1))
    return results


def _machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def _versions(packages: list[str]) -> dict[str, str]:
    return {
        name: installed.version
        for name in packages
        for installed in metadata.distributions(name=name)
    }


def load(paths: list[Path]) -> report.Results:
    results, *others = (json.loads(path.read_text()) for path in paths)
    for path, other in zip(paths[1:], others, strict=True):
        if any(other[key] != results[key] for key in ("machine", "clouds")):
            raise SystemExit(f"{path} and {paths[0]} differ in their machine or their clouds")
        results["rows"] += other["rows"]
        results["versions"] |= other["versions"]
    return results


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no family {', '.join(unknown)}; choose from {', '.join(FAMILIES)}")
    results = load(options.load) if options.load else run(options)
    print(report.table(results))
    if options.docs:
        report.update_page(DOCS / "performance.md", results)
        report.draw_chart(DOCS / "images" / f"speed-ups-{results['device_type']}.png", results)


if __name__ == "__main__":
    main()
