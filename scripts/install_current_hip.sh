#!/usr/bin/env bash
# Install a HIP that compiles and links for gfx942 on a Debian machine without ROCm, and print a folder for PATH.
#
#     PATH=$(sudo scripts/install_current_hip.sh [ROOT]):$PATH
#
# Debian testing's hipcc, hipify-perl, hipBLAS, hipCUB and rocThrust go into a chroot at ROOT (6 GB, about three
# minutes), so the machine's own packages stay as they are. The printed folder holds hipcc, hipify-perl, make and
# cmake, which run inside the chroot and so need root. They see /tmp, /home, $TMPDIR and the current folder.
set -euo pipefail
root=${1:-/var/cache/current_hipcc}

if [[ ! -x $root/usr/bin/hipcc ]]; then
    if [[ -n $(ls -A "$root" 2>/dev/null) && ! -e $root/debootstrap && ! -e $root/etc/debian_version ]]; then
        echo "$root holds other files. Name a new folder for the chroot." >&2
        exit 1
    fi
    {
        export DEBIAN_FRONTEND=noninteractive
        apt-get update -qq
        apt-get install -y -qq debootstrap
        # shellcheck disable=SC2016  # apt expands $(REPO_URI)
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
        if [[ ! -x $root/usr/bin/apt-get || -e $root/debootstrap ]]; then
            debootstrap --variant=minbase forky "$root" "$mirror" /usr/share/debootstrap/scripts/sid
        fi
        cp /etc/resolv.conf /etc/hosts "$root/etc/"
        chroot "$root" apt-get install -y -qq --no-install-recommends \
            make cmake g++ hipify-perl libamdhip64-dev libhipblas-dev libhipcub-dev librocthrust-dev hipcc
    } >&2
fi

# Each call mounts in a namespace of its own, so no mount outlives it.
mkdir -p "$root/commands"
for program in hipcc hipify-perl make cmake; do
    cat > "$root/commands/$program.new" <<END
#!/bin/sh
exec unshare --mount sh -ec '
    for seen in /proc /dev /tmp /home "\${TMPDIR:-/tmp}" "\$PWD"; do
        [ "\$seen" = / ] || { mkdir -p "$root\$seen"; mount --rbind "\$seen" "$root\$seen"; }
    done
    exec chroot "$root" env -C "\$PWD" PATH=/usr/bin HIP_PLATFORM=amd $program "\$@"' - "\$@"
END
    chmod +x "$root/commands/$program.new"
    mv "$root/commands/$program.new" "$root/commands/$program"
done
echo "$root/commands"
