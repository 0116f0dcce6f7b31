#!/usr/bin/env bash
# Type-checks Verbatim for Apple Silicon on a Linux machine. Nothing is linked or run.
#
# usage: tools/check-macos.sh
#
# If the default toolchain lacks the target, micromamba installs one that has it from conda-forge, in $MACOS_TOOLCHAIN.
set -euo pipefail
cd "$(dirname "$0")/.."

target=aarch64-apple-darwin
if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
    toolchain=${MACOS_TOOLCHAIN:-${XDG_CACHE_HOME:-$HOME/.cache}/verbatim-macos-toolchain}
    if [ ! -d "$toolchain/lib/rustlib/$target" ]; then
        micromamba create --quiet --yes --no-deps --prefix "$toolchain" --channel conda-forge \
            rust=1.94 rust-std-x86_64-unknown-linux-gnu=1.94 "rust-std-$target=1.94"
    fi
    export RUSTC=$toolchain/bin/rustc
fi

# Two dependencies compile C, which needs Apple's headers. A check reads no object file, so empty ones will do.
mkdir -p target/macos
cat >target/macos/empty-output <<'SCRIPT'
#!/bin/sh
for word; do case $word in *.o | *.a) touch "$word" ;; esac; done
SCRIPT
chmod +x target/macos/empty-output
export CC_aarch64_apple_darwin=$PWD/target/macos/empty-output AR_aarch64_apple_darwin=$PWD/target/macos/empty-output
cargo check --locked --target $target --target-dir target/macos --package verbatim --all-targets
