# Sourced by run, with $here set: installs packages and fills the cache.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/millrace-vm
PATH=$PATH:/usr/sbin:/sbin:/usr/local/go/bin
mkdir -p "$cache"

die() {
	echo "vm: $*" >&2
	exit 1
}

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
	local output
	output=$("$@" 2>&1) || die "$* failed: $output"
}

digest() { sha256sum | cut -c1-12; }

install_packages() {
	local package missing=()
	for package; do
		[[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *'ok installed' ]] || missing+=("$package")
	done
	((${#missing[@]})) || return 0
	echo "vm: installing ${missing[*]}" >&2
	quietly apt-get update
	DEBIAN_FRONTEND=noninteractive quietly apt-get install -y --no-install-recommends "${missing[@]}"
}

# unpack PATTERN DIR: unpacks, without installing it, the newest package that matches.
unpack() {
	local package
	quietly apt-get update
	package=$(apt-cache search --names-only "$1" | cut -d' ' -f1 | sort -V | tail -n1)
	[[ $package ]] || die "no package matches $1"
	echo "vm: fetching $package" >&2
	rm -rf "$2"
	mkdir -p "$2"
	(cd "$2" && quietly apt-get download "$package" && dpkg-deb -x ./*.deb . && rm ./*.deb)
}

# Firmware layouts do not depend on the guest's kernel, so one header serves all.
prepare_header() {
	header=$cache/mlx5_ifc.h
	[[ -f $header ]] && return
	unpack '^linux-headers-6\.12\.[0-9][^ ]*-common$' "$cache/headers"
	mv "$cache"/headers/usr/src/*/include/linux/mlx5/mlx5_ifc.h "$header"
	rm -rf "$cache/headers"
}

# prepare_image SERIES: leaves a kernel and its modules in $image, and sets $initramfs.
prepare_image() {
	image=$cache/linux-$1
	if [[ ! -e $image/kernel ]]; then
		unpack "^linux-image-${1//./\\.}\\.[0-9]+(-[0-9]+|\\+deb[0-9]+)-amd64\$" "$image"
		[[ -d $image/lib ]] || ln -s usr/lib "$image/lib"
		depmod -b "$image" "$(ls "$image/lib/modules")"
		mv "$image"/boot/vmlinuz-* "$image/kernel"
	fi
	# Named after its sources, so that no run replaces one that another is booting.
	initramfs=$image/initramfs-$(cat "$here/guest/init" "$here/guest/modules" | digest)
	[[ -f $initramfs ]] || build_initramfs
}

build_initramfs() {
	local tree=$image/tree module parameters file name
	rm -rf "$tree"
	mkdir -p "$tree/bin" "$tree/modules"
	cp /bin/busybox "$tree/bin"
	install -m 755 "$here/guest/init" "$tree/init"
	while read -r module parameters; do
		for file in $(modprobe -C /dev/null -d "$image" -S "$(ls "$image/lib/modules")" --show-depends "$module" |
			awk '$1 == "insmod" { print $2 }'); do
			name=$(basename "$file" .xz)
			[[ -f $tree/modules/$name ]] && continue
			xz -dcf "$file" >"$tree/modules/$name"
			[[ $name == "$module.ko" ]] && echo "$name $parameters" || echo "$name"
		done
	done < <(grep -v '^#' "$here/guest/modules") >"$tree/modules/order"
	(cd "$tree" && find . | cpio -o -H newc --quiet) >"$image/initramfs.new"
	mv "$image/initramfs.new" "$initramfs"
	rm -rf "$tree"
}
