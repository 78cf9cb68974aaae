package host

import (
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host/rtnl"
)

func u32(v uint32) []byte { return native.AppendUint32(nil, v) }

func linkMessage(kind string, data, more rtnl.Attrs) []byte {
	a := rtnl.Attrs{
		unix.IFLA_IFNAME: []byte("it\x00"), unix.IFLA_LINK: u32(2),
		unix.IFLA_LINKINFO: rtnl.Attrs{unix.IFLA_INFO_KIND: []byte(kind), unix.IFLA_INFO_DATA: data.Encode()}.Encode(),
	}
	return slices.Concat(u32(0), u32(3), u32(0), u32(0), a.Encode(), more.Encode())
}

func FuzzParseLink(f *testing.F) {
	vlan := rtnl.Attrs{
		unix.IFLA_VLAN_ID: native.AppendUint16(nil, 7), unix.IFLA_VLAN_PROTOCOL: {0x88, 0xa8}, unix.IFLA_VLAN_FLAGS: make([]byte, 8),
		unix.IFLA_VLAN_EGRESS_QOS: rtnl.Attrs{unix.IFLA_VLAN_QOS_MAPPING: slices.Concat(u32(0), u32(5))}.Encode(),
	}
	gre := rtnl.Attrs{7: {198, 18, 0, 1}}
	for _, c := range []struct {
		message []byte
		want    Link
	}{
		{linkMessage("vlan", vlan, nil), Link{Kind: "vlan", VLAN: 7, VLANProtocol: 0x88a8, VLANPriority: 5, Parent: 2}},
		{linkMessage("vlan", vlan, rtnl.Attrs{unix.IFLA_LINK_NETNSID: u32(0)}), Link{Kind: "vlan", VLAN: 7, VLANProtocol: 0x88a8, VLANPriority: 5, Foreign: true}},
		{linkMessage("gre", gre, nil), Link{Kind: "gre", GRE: gre}},
		{linkMessage("gretap", gre, rtnl.Attrs{unix.IFLA_MASTER: u32(9)}), Link{Kind: "gretap", Master: 9}},
	} {
		c.want.Index, c.want.Name = 3, "it"
		c.want.RXQueues, c.want.TXQueues = 1, 1
		if got, err := parseLink(c.message); err != nil || !reflect.DeepEqual(got, c.want) {
			f.Errorf("got %+v, %v; want %+v", got, err, c.want)
		}
		f.Add(c.message)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		if l, err := parseLink(message); err == nil && (l.Parent != 0 && l.Kind != "vlan" || l.RXQueues < 1 || l.VLANPriority > 7) {
			t.Fatalf("accepted %+v", l)
		}
	})
}

func FuzzParseAddress(f *testing.F) {
	const tentative = unix.IFA_F_TENTATIVE
	want := netip.MustParsePrefix("fd00::2/64")
	withPeer := rtnl.Attrs{unix.IFA_LOCAL: want.Addr().AsSlice(), unix.IFA_ADDRESS: want.Addr().Next().AsSlice()}
	for flags, wantUsable := range map[byte]bool{0: true, tentative: false, tentative | unix.IFA_F_OPTIMISTIC: true, unix.IFA_F_DADFAILED: false} {
		message := slices.Concat([]byte{unix.AF_INET6, 64, flags, 0}, u32(3), withPeer.Encode())
		if link, prefix, usable := parseAddress(message); link != 3 || prefix != want || usable != wantUsable {
			f.Errorf("flags %#x: %d, %v, %v", flags, link, prefix, usable)
		}
		f.Add(message)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		if _, prefix, usable := parseAddress(message); usable && !prefix.IsValid() {
			t.Fatalf("accepted %v", prefix)
		}
	})
}

func FuzzParseNeighbours(f *testing.F) {
	f.Add(slices.Concat(u32(unix.AF_INET), u32(3), u32(0), rtnl.Attrs{unix.NDA_DST: {198, 18, 0, 1}}.Encode()))
	f.Fuzz(func(t *testing.T, message []byte) {
		got := parseNeighbours([]netlink.Message{{Data: message}})
		if short := len(message) < unix.SizeofNdMsg; short != (got == nil) {
			t.Fatalf("%d bytes gave %v", len(message), got)
		}
	})
}

// A busyKernel has one link, and spoils dumps of one kind.
type busyKernel struct {
	Netlink
	kind          netlink.HeaderType
	interruptions int
	err           error
}

func (k *busyKernel) Execute(request netlink.Message) ([]netlink.Message, error) {
	spoil := request.Header.Type == k.kind
	switch {
	case spoil && k.err != nil:
		return nil, k.err
	case spoil && k.interruptions > 0:
		k.interruptions--
		return []netlink.Message{{Header: netlink.Header{Flags: netlink.DumpInterrupted}}}, nil
	case request.Header.Type == unix.RTM_GETLINK:
		return []netlink.Message{{Data: linkMessage("veth", nil, nil)}}, nil
	}
	return nil, nil
}

func TestASpoiltDumpIsNeverBelieved(t *testing.T) {
	for _, kind := range []netlink.HeaderType{unix.RTM_GETLINK, unix.RTM_GETADDR} {
		for k, want := range map[busyKernel]error{{interruptions: 3}: nil, {interruptions: 1000}: rtnl.ErrInterrupted, {err: unix.ENOMEM}: unix.ENOMEM} {
			k.kind = kind
			if links, err := readLinks(&k); !errors.Is(err, want) || (len(links) == 1) != (want == nil) {
				t.Errorf("%+v: %v, %v", k, links, err)
			}
		}
	}
}
