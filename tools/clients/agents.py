"""Run real coding agents through a two-step tool loop against a scripted model, and check the prompt cache.

usage: agents.py SCRIPTED MODEL_DIR [claude] [codex] [opencode]

SCRIPTED is built by `cargo build -p verbatim-server --example scripted`, and MODEL_DIR is a SmolLM2-Instruct folder,
for its tokenizer and template. The agents must be on PATH (npm: @anthropic-ai/claude-code, @openai/codex, opencode-ai).
Each gets a scratch home, an environment with nothing of yours but PATH, and its telemetry turned off.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# In both files, so that the model moves on only when a tool has really read one. Digits tokenise the same anywhere.
MARKER = "7391846205"
TASK, ANSWER = "Read a.txt and then b.txt.", "Both files are read."


@dataclass
class Agent:
    tool: str
    arguments: Callable[[Path], dict[str, str]]
    # Writes any settings under the home, and gives the command and its environment.
    set_up: Callable[[str, Path], tuple[list[str], dict[str, str]]]


def claude(url: str, _: Path) -> tuple[list[str], dict[str, str]]:
    return ["claude", "--model", "verbatim", "-p", TASK], {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def codex(url: str, home: Path) -> tuple[list[str], dict[str, str]]:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "verbatim"
model_provider = "verbatim"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.verbatim]
name = "Verbatim"
base_url = "{url}/v1"
wire_api = "responses"
""")
    return ["codex", "exec", "--skip-git-repo-check", TASK], {}


def opencode(url: str, home: Path) -> tuple[list[str], dict[str, str]]:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"local": {"limit": {"context": 131072, "output": 8192}}},
    }
    config = {"provider": {"verbatim": provider}, "enabled_providers": ["verbatim"], "share": "disabled"}
    (home / "opencode.json").write_text(json.dumps(config))
    off = {
        f"OPENCODE_DISABLE_{part}": "1" for part in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    }
    environment = {"OPENCODE_CONFIG": str(home / "opencode.json"), "npm_config_offline": "true", **off}
    return ["opencode", "run", "--model", "verbatim/local", TASK], environment


AGENTS = {
    "claude": Agent("Read", lambda file: {"file_path": str(file)}, claude),
    "codex": Agent("exec_command", lambda file: {"cmd": f"cat {file}"}, codex),
    "opencode": Agent("read", lambda file: {"filePath": str(file)}, opencode),
}


def run(agent: Agent, scripted: Path, model: Path, home: Path) -> str:
    """The server's log."""
    work = home / "work"
    work.mkdir()
    replies = []
    for file in (work / "a.txt", work / "b.txt"):
        file.write_text(f"{MARKER}\n")
        call = json.dumps({"name": agent.tool, "arguments": agent.arguments(file)})
        replies.append(f"<think>\nNext is {file.name}.\n</think>\n\n<tool_call>\n{call}\n</tool_call>")
    vocabulary = str(json.loads((model / "config.json").read_text())["vocab_size"])
    serve = [str(scripted), str(model), vocabulary, "0", MARKER, *replies, ANSWER]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True, env={"NO_COLOR": "1"}) as server:
        assert server.stderr
        try:
            url = next(line.split()[-1] for line in server.stderr if "listening on" in line)
            command, environment = agent.set_up(url, home)
            environment |= {"HOME": str(home), "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
            done = subprocess.run(
                command, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
            )
        finally:
            server.terminate()
        log = server.stderr.read()
    assert done.returncode == 0 and ANSWER in done.stdout, f"{done.stdout}\n{done.stderr[-2000:]}\n{log[-2000:]}"
    return log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripted", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("agents", nargs="*", default=list(AGENTS))
    args = parser.parse_args()
    for name in args.agents:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            log = run(AGENTS[name], args.scripted, args.model, Path(home))
        assert "refused" not in log, log
        # Side requests, such as for a title, have no tools and so are shorter.
        requests = re.findall(r"done in .*: (\d+) prompt tokens \((\d+) cached\)", log)
        turns = sorted((int(prompt), int(cached)) for prompt, cached in requests)[-3:]
        print(f"{name}: (prompt, cached) tokens by turn: {turns}", flush=True)
        assert len(turns) == 3 and all(turns[turn + 1][1] >= 0.9 * turns[turn][0] for turn in (0, 1))


if __name__ == "__main__":
    main()
