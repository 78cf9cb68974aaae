//go:build linux

package rtnl

import (
	"bytes"
	"maps"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func FuzzAttrs(f *testing.F) {
	f.Add(Attrs{1: {1}, 2: Attrs{3: []byte("text\x00")}.Encode(), 4: nil}.Encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		a := ParseAttrs(b, 0)
		for kind, data := range a {
			if len(data) < 4 && a.U32(kind) != 0 || len(data) < 16 && a.U64(kind, 8) != 0 || len(a.Text(kind)) > len(data) {
				t.Fatalf("read past the end of %x", data)
			}
		}
		if again := ParseAttrs(a.Encode(), 0); !maps.EqualFunc(a, again, bytes.Equal) {
			t.Fatalf("%v became %v", a, again)
		}
	})
}

// A oneReply answers every request with its bytes.
type oneReply []byte

func (r oneReply) Execute(netlink.Message) ([]netlink.Message, error) {
	return []netlink.Message{{Data: r}}, nil
}

func (oneReply) Close() error { return nil }

func FuzzFindFamily(f *testing.F) {
	group := Attrs{unix.CTRL_ATTR_MCAST_GRP_NAME: []byte("monitor")}
	group.SetU32(unix.CTRL_ATTR_MCAST_GRP_ID, 6)
	family := Attrs{unix.CTRL_ATTR_FAMILY_NAME: []byte("ethtool"), unix.CTRL_ATTR_MCAST_GROUPS: Attrs{1: group.Encode()}.Encode()}
	reply := append(make([]byte, unix.GENL_HDRLEN), family.Encode()...)
	if got, err := FindFamily(oneReply(reply), "ethtool"); err != nil || got.Groups["monitor"] != 6 {
		f.Errorf("%+v, %v", got, err)
	}
	f.Add(reply)
	f.Fuzz(func(t *testing.T, reply []byte) {
		if _, err := FindFamily(oneReply(reply), "ethtool"); !Unavailable(err) && !bytes.Contains(reply, []byte("ethtool")) {
			t.Fatalf("%x gave %v", reply, err)
		}
	})
}
