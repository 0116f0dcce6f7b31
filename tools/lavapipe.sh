#!/usr/bin/env bash
# Runs a command with Mesa's software Vulkan driver as the only one, so that the portable back end can be tested with no GPU.
#
# usage: tools/lavapipe.sh COMMAND...
#
# micromamba installs the driver from conda-forge, in $LAVAPIPE. Debian 12's older one, which does not fuse multiply-adds, is
# unpacked beside it and named in $VERBATIM_UNFUSED_DRIVER, for the test that it is refused.
set -euo pipefail

folder=${LAVAPIPE:-${XDG_CACHE_HOME:-$HOME/.cache}/verbatim-lavapipe}
if [ ! -d "$folder/loader" ]; then
    micromamba create --quiet --yes --prefix "$folder/new" --channel conda-forge mesa-lavapipe=26.2.3 libvulkan-loader
    mkdir -p "$folder/old/partial"
    # With those of its dependencies that the system lacks.
    apt-get install -qq --download-only --reinstall --no-install-recommends \
        -o Debug::NoLocking=1 -o Dir::Cache::archives="$folder/old" mesa-vulkan-drivers
    for package in "$folder"/old/*.deb; do dpkg -x "$package" "$folder/old"; done
    sed "s|\"/usr/|\"$folder/old/usr/|" "$folder"/old/usr/share/vulkan/icd.d/lvp_icd.*.json >"$folder/old/driver.json"
    # By itself, so that none of conda's other libraries hides the system's.
    mkdir "$folder/loader"
    cp "$folder/new/lib/libvulkan.so.1" "$folder/loader"
fi

export VK_DRIVER_FILES VERBATIM_UNFUSED_DRIVER=$folder/old/driver.json MESA_SHADER_CACHE_DIR=$folder/shaders
VK_DRIVER_FILES=$(echo "$folder"/new/share/vulkan/icd.d/lvp_icd.*.json)
export LD_LIBRARY_PATH=$folder/loader:$folder/old/usr/lib/$(uname -m)-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
exec "$@"
