package rss

import (
	"net/netip"
	"slices"
	"testing"
)

// The key and vectors of Microsoft's "Verifying the RSS Hash Calculation".
const publishedKey = "6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa"

func TestPublishedVectors(t *testing.T) {
	var key Key
	if err := key.UnmarshalText([]byte(publishedKey)); err != nil {
		t.Fatal(err)
	}
	for _, v := range []struct {
		src, dst         string
		addrs, withPorts uint32
	}{
		{"66.9.149.187:2794", "161.142.100.80:1766", 0x323e8fc2, 0x51ccc178},
		{"199.92.111.2:14230", "65.69.140.83:4739", 0xd718262a, 0xc626b0ea},
		{"24.19.198.95:12898", "12.22.207.184:38024", 0xd2d0a5de, 0x5c2b394a},
		{"38.27.205.30:48228", "209.142.163.6:2217", 0x82989176, 0xafc7327f},
		{"153.39.163.191:44251", "202.188.127.2:1303", 0x5d1809c5, 0x10e828a2},
		{"[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", 0x2cc18cd5, 0x40207d3d},
		{"[3ffe:501:8::260:97ff:fe40:efab]:14230", "[ff02::1]:4739", 0x0f0c461c, 0xdde51bbf},
		{"[3ffe:1900:4545:3:200:f8ff:fe21:67cf]:44251", "[fe80::200:f8ff:fe21:67cf]:38024", 0x4b61e985, 0x02d1feef},
	} {
		src, dst := netip.MustParseAddrPort(v.src), netip.MustParseAddrPort(v.dst)
		if got := key.Hash(src, dst); got != v.withPorts {
			t.Errorf("%v to %v: %#x, want %#x", src, dst, got, v.withPorts)
		}
		if got := key.Hash(netip.AddrPortFrom(src.Addr(), 0), netip.AddrPortFrom(dst.Addr(), 0)); got != v.addrs {
			t.Errorf("%v to %v without ports: %#x, want %#x", src, dst, got, v.addrs)
		}
	}
}

func TestTableIsEven(t *testing.T) {
	for tiles := 1; tiles <= 64; tiles++ {
		table, err := NewTable(tiles, 512)
		if err != nil {
			t.Fatal(err)
		}
		share := make([]int, tiles)
		for hash := range uint32(512) {
			share[table.Tile(hash|0xabcd0000)]++
		}
		if slices.Max(share)-slices.Min(share) > 1 {
			t.Errorf("%d tiles get %v", tiles, share)
		}
	}
	for _, bad := range [][2]int{{0, 4}, {5, 4}, {2, 6}} {
		if _, err := NewTable(bad[0], bad[1]); err == nil {
			t.Errorf("NewTable%v succeeded", bad)
		}
	}
}

func FuzzKeyText(f *testing.F) {
	f.Add(publishedKey)
	f.Add("6d:5a")
	f.Fuzz(func(t *testing.T, text string) {
		var key, again Key
		if key.UnmarshalText([]byte(text)) != nil {
			return
		}
		written, _ := key.MarshalText()
		if err := again.UnmarshalText(written); err != nil || again != key {
			t.Fatalf("%q did not survive as %q: %v", text, written, err)
		}
	})
}
