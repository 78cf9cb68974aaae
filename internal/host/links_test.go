package host

import (
	"slices"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func vlanMessage(t testing.TB, parentElsewhere bool) []byte {
	e := netlink.NewAttributeEncoder()
	e.String(unix.IFLA_IFNAME, "eth0.7")
	e.Nested(unix.IFLA_LINKINFO, func(e *netlink.AttributeEncoder) error {
		e.String(unix.IFLA_INFO_KIND, "vlan")
		e.Nested(unix.IFLA_INFO_DATA, func(e *netlink.AttributeEncoder) error {
			e.Uint16(unix.IFLA_VLAN_ID, 7)
			e.Uint64(unix.IFLA_VLAN_FLAGS, 1)
			return nil
		})
		return nil
	})
	if e.Uint32(unix.IFLA_LINK, 2); parentElsewhere {
		e.Uint32(unix.IFLA_LINK_NETNSID, 0)
	}
	attributes, err := e.Encode()
	if err != nil {
		t.Fatal(err)
	}
	return slices.Concat([]byte{4: 3, 15: 0}, attributes)
}

func FuzzParseLink(f *testing.F) {
	for elsewhere, parent := range map[bool]int{false: 2, true: 0} {
		if l, err := parseLink(vlanMessage(f, elsewhere)); err != nil || l.Name != "eth0.7" || l.Index != 3 || l.VLAN != 7 || l.Parent != parent {
			f.Errorf("%+v, %v", l, err)
		}
		f.Add(vlanMessage(f, elsewhere))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		if l, err := parseLink(message); err == nil && l.Parent != 0 && l.Kind != "vlan" {
			t.Fatalf("%+v has a parent", l)
		}
	})
}
