#!/usr/bin/env bash
# Builds verbatim-VERSION-TARGET.tar.gz and its SHA-256 in the folder given, by default target/dist.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:-$root/target/dist}"
out=$(cd "${1:-$root/target/dist}" && pwd)
cd "$root"

cargo build --release --locked
binary=${CARGO_TARGET_DIR:-target}/release/verbatim
name=verbatim-$("$binary" --version | cut -d' ' -f2)-$(rustc --print host-tuple)

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$stage/$name/completions"
cp -r "$binary" README.md LICENSE-APACHE LICENSE-MIT benchmarks docs packaging/verbatim.service "$stage/$name"
cp crates/server/page/vendor/*.LICENSE "$stage/$name"
"$binary" completions bash >"$stage/$name/completions/verbatim.bash"
"$binary" completions zsh >"$stage/$name/completions/_verbatim"
"$binary" completions fish >"$stage/$name/completions/verbatim.fish"

tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner -czf "$out/$name.tar.gz" "$name"
(cd "$out" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$out/$name.tar.gz"
