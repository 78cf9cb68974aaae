package control

import (
	"net/netip"
	"testing"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var all = Options{Info: true, Class: true, TTL: true}

func TestOthersReadWhatIsWritten(t *testing.T) {
	room, marks := make([]byte, 128), packet.Marks{Link: 9, TTL: 7, Class: 0xb9}
	var v4 ipv4.ControlMessage
	n, _ := Write(room, all, netip.MustParseAddr("198.18.0.2"), marks)
	testutil.Check(t, v4.Parse(room[:n]))
	if v4.TTL != 7 || v4.IfIndex != 9 || v4.Dst.String() != "198.18.0.2" {
		t.Errorf("IPv4: %v", &v4)
	}
	var v6 ipv6.ControlMessage
	n, _ = Write(room, all, netip.MustParseAddr("fd00::2"), marks)
	testutil.Check(t, v6.Parse(room[:n]))
	if v6.HopLimit != 7 || v6.IfIndex != 9 || v6.TrafficClass != 0xb9 || v6.Dst.String() != "fd00::2" {
		t.Errorf("IPv6: %v", &v6)
	}
	v6.Src = v6.Dst
	if s, err := Parse(v6.Marshal()); err != nil || s.Marks != marks || s.Source.String() != "fd00::2" {
		t.Errorf("parsed %+v, %v", s, err)
	}
	if n, flags := Write(room[:8], all, netip.IPv6Loopback(), marks); n != 0 || flags == 0 {
		t.Errorf("with no room: %d bytes, flags %#x", n, flags)
	}
}

func FuzzParse(f *testing.F) {
	room := make([]byte, 128)
	n, _ := Write(room, all, netip.IPv6Loopback(), packet.Marks{TTL: 1})
	f.Add(room[:n])
	f.Add(room[:n-9])
	f.Fuzz(func(t *testing.T, messages []byte) {
		if s, err := Parse(messages); err == nil && (s.Segment < 0 || s.Source.Is4In6()) {
			t.Errorf("%+v", s)
		}
	})
}
