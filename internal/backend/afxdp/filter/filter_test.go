package filter

import (
	"math/bits"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/testutil"
)

// What the program does with frames is tested on veth, in package afxdp.

func TestEveryVariantLoads(t *testing.T) {
	testutil.NeedRoot(t)
	testutil.NoLeaks(t)
	for variant := range 4 {
		cfg := Config{MaxFrame: 1792, MultiBuffer: variant&1 != 0, PassUnfinished: variant&2 != 0}
		f, err := Load(cfg)
		if err != nil {
			t.Fatalf("%+v: %v", cfg, err)
		}
		// Root has CAP_PERFMON, so only a fault in the quick path could lose it.
		if (f.NoQuickPath != nil) != cfg.PassUnfinished {
			t.Errorf("%+v: the quick path: %v", cfg, f.NoQuickPath)
		}
		testutil.Check(t, f.Close())
	}
}

// The verifier is stricter without CAP_PERFMON, most of all in Linux 6.1, so the guests run this too.
func TestLoadsWithoutPerfmon(t *testing.T) {
	testutil.NeedRoot(t)
	runtime.LockOSThread() // for good, so that the thread ends with the test
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	testutil.Check(t, unix.Capget(&header, &sets[0]))
	sets[0].Effective &^= 1 << unix.CAP_SYS_ADMIN
	sets[1].Effective &^= 1 << (unix.CAP_PERFMON - 32)
	testutil.Check(t, unix.Capset(&header, &sets[0]))
	for _, passUnfinished := range []bool{false, true} {
		f, err := Load(Config{MaxFrame: 1792, PassUnfinished: passUnfinished})
		testutil.Check(t, err)
		if info, err := f.program.Info(); err == nil {
			verified, _ := info.VerifiedInstructions()
			t.Logf("the verifier went through %d instructions; without the quick path: %v; without stamps: %v", verified, f.NoQuickPath, f.NoStamps)
		}
		testutil.Check(t, f.Close())
	}
}

func TestEveryTunnelHasItsKinds(t *testing.T) {
	for i := 1; i < 256; i++ {
		tunnel := flow.Tunnel(i)
		exists := flow.Rule{Tunnel: tunnel, Port: 1}.Validate() == nil
		if exists != slices.Contains(tunnels, tunnel) || exists && i >= maxTunnels {
			t.Errorf("tunnel %d: rules can name it: %v; the program parses %v, and has room for %d", i, exists, tunnels, maxTunnels)
		}
	}
}

// The rules overlap, so they share a slot of the quick path and a kindHost key.
func TestSharedSlotsAndKeysFollowTheirUsers(t *testing.T) {
	testutil.NeedRoot(t)
	f := testutil.Must(Load(Config{MaxFrame: 1792}))
	defer f.Close()
	own, other := netip.MustParseAddr("198.18.0.2"), netip.MustParseAddr("198.18.0.9")
	scope := &backend.Scope{MAC: [6]byte{2}, Addrs: []netip.Addr{own}}
	testutil.Check(t, f.SetScope(scope))
	rules := []flow.Rule{{Port: 9000}, {Addr: own, Port: 9000}, {Addr: other, Port: 9000}}
	testutil.Check(t, f.Add(rules))
	slot := &f.arrays.ports[bits.ReverseBytes16(9000)].dst
	otherWord, _ := quickAddr(other, scope)
	for _, step := range []struct {
		removed []flow.Rule
		want    uint32
	}{{nil, anyLocal}, {rules[1:2], anyLocal}, {rules[:1], otherWord}, {rules[2:], 0}} {
		testutil.Check(t, f.Remove(step.removed))
		if *slot != step.want {
			t.Errorf("without %v the slot has %#x, want %#x", step.removed, *slot, step.want)
		}
	}
	var k [keySize]byte
	var value uint32
	var values []uint32
	for entries := f.trie.Iterate(); entries.Next(&k, &value); {
		values = append(values, value)
	}
	if !slices.Equal(values, []uint32{hostLocal | hostHasSocket}) || f.settings.masks != [numKinds]uint32{} {
		t.Errorf("left: values %v, masks %v", values, f.settings.masks)
	}
}

func TestLayoutsMatchTheProgram(t *testing.T) {
	var k key
	var s settings
	var a *arrays
	var row portRow
	const fields = keyFields - keyHead
	got := [...]uintptr{
		unsafe.Offsetof(k.kind), unsafe.Offsetof(k.mask), unsafe.Offsetof(k.outerPort), unsafe.Offsetof(k.port), unsafe.Offsetof(k.vlan),
		unsafe.Offsetof(k.tunnelKey), unsafe.Offsetof(k.dst), unsafe.Offsetof(k.src), unsafe.Sizeof(k),
		unsafe.Offsetof(s.mac), unsafe.Offsetof(s.promiscuous), unsafe.Offsetof(s.stampKey), unsafe.Offsetof(s.masks), unsafe.Sizeof(s),
		unsafe.Offsetof(a.fingerprints), unsafe.Offsetof(a.local), unsafe.Offsetof(a.sourceMasks), unsafe.Sizeof(*a),
		unsafe.Offsetof(row.dst), unsafe.Offsetof(row.form4), unsafe.Offsetof(row.form6), unsafe.Offsetof(row.tunnel),
	}
	want := [...]uintptr{
		kindAt, maskAt, outerPortAt, fields + portAt, fields + vlanAt,
		fields + tunnelKeyAt, keyDst - keyHead, keySrc - keyHead, keySize,
		settingsMAC, settingsPromiscuous, settingsStampKey, settingsMasks, settingsSize,
		fingerprintRows * rowSize, localRows * rowSize, sourceMaskRows * rowSize, numRows * rowSize,
		dstAt, form4At, form6At, tunnelAt,
	}
	if got != want {
		t.Errorf("Go has %v, the program %v", got, want)
	}
}
