#!/usr/bin/env bash
# Checks that the recorded hashes and receipts are append-only: each file still begins with every version of it that
# was ever committed. A change that moves a record needs a new arithmetic id, and so a new file.
set -euo pipefail
cd "$(dirname "$0")/.."

records=('crates/*/tests/goldens/*' testdata/receipts testdata/released)

if [ ! -e .git ]; then
    echo "skipped: the records are judged by their history, and this is not a git checkout"
    exit
fi

versions=0 broken=0
while read -r _ _ _ blob _ path; do
    versions=$((versions + 1))
    if ! cmp --silent --bytes "$(git cat-file -s "$blob")" "$path" <(git cat-file blob "$blob"); then
        echo "$path was changed, and not only added to; compare it with \`git show ${blob:0:12}\`" >&2
        broken=1
    fi
done < <(git log --raw --no-abbrev --no-renames --diff-filter=AM --format= -- "${records[@]}" | grep '^:')

[ "$versions" -gt 0 ] || { echo "no record was found in the history" >&2; exit 1; }
[ "$broken" = 0 ] && echo "$versions versions of the records are kept"
