#!/usr/bin/env bash
# Checks NEON's bits on an x86-64 Linux machine: builds the CPU back end's tests for aarch64 and runs them under qemu.
# It also checks that the CUDA back end compiles for aarch64.
#
# usage: tools/neon-test.sh [TEST FILTER...]
#
# Needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross. If the default toolchain lacks the target,
# micromamba installs one that has it from conda-forge, in $NEON_TOOLCHAIN.
set -euo pipefail
cd "$(dirname "$0")/.."

target=aarch64-unknown-linux-gnu
for program in qemu-aarch64 aarch64-linux-gnu-gcc; do
    command -v "$program" >/dev/null || { echo "$program is missing: see the top of $0" >&2; exit 1; }
done

if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
    toolchain=${NEON_TOOLCHAIN:-${XDG_CACHE_HOME:-$HOME/.cache}/verbatim-neon-toolchain}
    if [ ! -d "$toolchain/lib/rustlib/$target" ]; then
        # Without dependencies, which would bring a whole C toolchain.
        micromamba create --quiet --yes --no-deps --prefix "$toolchain" --channel conda-forge \
            rust=1.94 rust-std-x86_64-unknown-linux-gnu=1.94 "rust-std-$target=1.94"
    fi
    export RUSTC=$toolchain/bin/rustc
fi

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
[ $# -gt 0 ] || set -- vector_sets_give_the_recorded_bits drafts:: edges::
# Its own folder, because another compiler would rebuild the build scripts of the ordinary one.
cross=(--locked --target "$target" --target-dir target/neon)
cargo test "${cross[@]}" --package verbatim-cpu --test cpu -- --nocapture "$@"
cargo check "${cross[@]}" --package verbatim-cuda
