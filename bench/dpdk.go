package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// privateHeaders are the folders of DPDK's source that its mlx5 driver includes from.
var privateHeaders = []string{
	"drivers/net/mlx5", "drivers/net/mlx5/linux", "drivers/common/mlx5", "drivers/common/mlx5/linux",
	"lib/ethdev", "lib/eal/include", "lib/eal/linux/include", "drivers/bus/pci", "drivers/bus/auxiliary",
}

// Without --whole-archive, mlx5_rx_burst_vec would be a weak stub that returns 0.
const dpdkLibraries = "-Wl,--whole-archive -l:librte_net_mlx5.a -Wl,--no-whole-archive -l:librte_common_mlx5.a" +
	" -Wl,--no-as-needed -lrte_mempool_ring -lrte_ethdev -lrte_mbuf -lrte_mempool -lrte_ring -lrte_eal -lrte_kvargs -lrte_hash" +
	" -lrte_net -lrte_meter -lrte_pci -lrte_bus_pci -lrte_bus_auxiliary -lrte_telemetry -lmlx5 -libverbs -lbsd -lm"

// startDPDK is startC for a peer that includes c/dpdk.h.
func startDPDK(s *session, name string, flags []string, args ...string) (*cPeer, error) {
	source, _, err := dpdkSource()
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(source); err != nil {
		return nil, skipped("needs DPDK's private headers, which bench/run gets with apt")
	}
	public, err := outputOf("", "pkg-config", "--cflags", "libdpdk")
	if err != nil {
		return nil, err
	}
	all := []string{"-D_GNU_SOURCE", "-DALLOW_INTERNAL_API", "-DALLOW_EXPERIMENTAL_API", "-I" + source}
	for _, dir := range privateHeaders {
		all = append(all, "-I"+filepath.Join(source, dir))
	}
	return startC(s, name, slices.Concat(all, flags, strings.Fields(public), strings.Fields(dpdkLibraries)), args...)
}

// dpdkSource returns where the source of the installed DPDK belongs.
func dpdkSource() (dir, version string, err error) {
	version, err = outputOf("", "dpkg-query", "--show", "--showformat=${source:Version}", "libdpdk-dev")
	if err != nil || version == "" {
		return "", "", skipped("needs Debian's libdpdk-dev")
	}
	dir, err = cacheDir()
	return filepath.Join(dir, "dpdk-"+version), version, err
}

// fetchDPDK puts the source package of the installed DPDK in the cache, unless it is there.
func fetchDPDK() error {
	source, version, err := dpdkSource()
	if err != nil {
		return err
	}
	if _, err := os.Stat(source); err == nil {
		return nil
	}
	work, err := os.MkdirTemp(filepath.Dir(source), "fetch")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	if err := aptSource(work, version); err != nil {
		return err
	}
	archives, _ := filepath.Glob(filepath.Join(work, "dpdk_*.orig.tar.?z")) // the pattern is sound
	if len(archives) != 1 {
		return fmt.Errorf("DPDK's source package has the archives %q, not one", archives)
	}
	tree := filepath.Join(work, "tree")
	if err := os.Mkdir(tree, 0o755); err != nil {
		return err
	}
	_, err = outputOf(tree, "tar", "-xf", archives[0], "--no-same-owner", "--strip-components=1", "--wildcards",
		"*/drivers/*/mlx5", "*/drivers/bus", "*/lib/eal", "*/lib/ethdev")
	if err != nil {
		return err
	}
	if err := writeAutoconf(tree); err != nil {
		return err
	}
	return os.Rename(tree, source)
}

// aptSource downloads the source package into dir, from the archives that offer the
// installed library. It keeps its lists there too, and leaves the machine's alone.
func aptSource(dir, version string) error {
	offers, err := outputOf("", "apt-cache", "madison", "libdpdk-dev")
	if err != nil {
		return err
	}
	var list []byte
	for _, m := range regexp.MustCompile(`\| (\S+) (\S+)/(\S+) \S+ Packages`).FindAllStringSubmatch(offers, -1) {
		list = fmt.Appendln(list, "deb-src", m[1], m[2], m[3])
	}
	if list == nil {
		return errors.New("apt knows no archive with libdpdk-dev: run apt-get update")
	}
	if err := errors.Join(os.WriteFile(dir+"/sources.list", list, 0o644), os.MkdirAll(dir+"/lists/partial", 0o755)); err != nil {
		return err
	}
	apt := func(args ...string) error {
		_, err := outputOf(dir, "apt-get", append(args, "-o", "Dir::Etc::SourceList="+dir+"/sources.list", "-o", "Dir::Etc::SourceParts=-",
			"-o", "Dir::State::Lists="+dir+"/lists", "-o", "Dir::Cache="+dir)...)
		return err
	}
	if err := apt("update"); err != nil {
		return err
	}
	return apt("source", "--download-only", "dpdk="+version)
}

// writeAutoconf makes the header that DPDK's build would. Its meson.build lists
// macros, each with a header and a symbol that decides it.
func writeAutoconf(tree string) error {
	build, err := os.ReadFile(filepath.Join(tree, "drivers/common/mlx5/linux/meson.build"))
	if err != nil {
		return err
	}
	probe := regexp.MustCompile(`\[\s*'(HAVE_\w+)',\s*'([^']+)',\s*(?:'[^']+',\s*)?'([^']+)'\s*\]`)
	expanded := map[string]string{}
	var defines []byte
	for _, m := range probe.FindAllStringSubmatch(string(build), -1) {
		macro, header, symbol := m[1], m[2], m[3]
		if _, ok := expanded[header]; !ok { // a missing header has no symbols
			expanded[header], _ = outputOf("", "gcc", "-E", "-dD", "-include", header, "-xc", os.DevNull)
		}
		if regexp.MustCompile(`\b` + regexp.QuoteMeta(symbol) + `\b`).MatchString(expanded[header]) {
			defines = fmt.Appendln(defines, "#define", macro)
		}
	}
	return os.WriteFile(filepath.Join(tree, "mlx5_autoconf.h"), defines, 0o644)
}
