package filter

import (
	"testing"
	"unsafe"

	"github.com/millrace-io/millrace/internal/testutil"
)

// What the program does with frames is tested on veth, in package afxdp.

func TestEveryVariantLoads(t *testing.T) {
	testutil.NeedRoot(t)
	testutil.NoLeaks(t)
	for variant := range 4 {
		cfg := Config{MaxFrame: 1792, MultiBuffer: variant&1 != 0, PassUnfinished: variant&2 != 0}
		if f, err := Load(cfg); err != nil {
			t.Errorf("%+v: %v", cfg, err)
		} else if err := f.Close(); err != nil {
			t.Error(err)
		}
	}
}

func TestLayoutsMatchTheProgram(t *testing.T) {
	var k key
	var s settings
	const fields = keyFields - keyHead
	got := [...]uintptr{
		unsafe.Offsetof(k.kind), unsafe.Offsetof(k.v6), unsafe.Offsetof(k.shape), unsafe.Offsetof(k.port), unsafe.Offsetof(k.vlan),
		unsafe.Offsetof(k.tunnelKey), unsafe.Offsetof(k.dst), unsafe.Offsetof(k.src), unsafe.Sizeof(k),
		unsafe.Offsetof(s.mac), unsafe.Offsetof(s.promiscuous), unsafe.Offsetof(s.shapes), unsafe.Offsetof(s.local), unsafe.Offsetof(s.ports), unsafe.Sizeof(s),
	}
	want := [...]uintptr{
		kindAt, v6At, shapeAt, fields + portAt, fields + vlanAt,
		fields + tunnelKeyAt, keyDst - keyHead, keySrc - keyHead, keySize,
		settingsMAC, settingsPromiscuous, settingsShapes, settingsLocal, settingsPorts, settingsSize,
	}
	if got != want {
		t.Errorf("Go has %v, the program %v", got, want)
	}
}
