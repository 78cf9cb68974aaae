package flow

import (
	"net/netip"
	"strings"
	"testing"
)

func TestParse(t *testing.T) {
	addr, prefix := netip.MustParseAddr, netip.MustParsePrefix
	for text, want := range map[string]Rule{
		"udp:2055":                            {Port: 2055},
		" UDP:2055 , vlan = 7":                {Port: 2055, VLAN: 7},
		"UDP:9, IF = Feed-A.7":                {Port: 9, Interface: "Feed-A.7"},
		"gre,if=softnic/0,KEY=0XA":            {Tunnel: GRE, Everything: true, Key: 10, HasKey: true, Interface: "softnic/0"},
		"udp:4789":                            {Port: 4789},
		"udp:[::]:5000-5010":                  {Addr: addr("::"), Port: 5000, LastPort: 5010},
		"udp:9-9,tile=0":                      {Port: 9, HasTile: true},
		"vxlan,port=4789,tile=3":              {Tunnel: VXLAN, Everything: true, Tile: 3, HasTile: true},
		"geneve/udp:9,port=4789,key=0xffffff": {Tunnel: Geneve, Port: 9, OuterPort: 4789, Key: 1<<24 - 1, HasKey: true},
		"udp:*":                               {AnyPort: true},
		"udp:[ff02::1]:5000":                  {Addr: addr("ff02::1"), Port: 5000},
		"udp:9,src=198.18.0.1":                {Port: 9, Src: prefix("198.18.0.1/32")},
		"gre/udp:198.18.0.2:9000,key=7":       {Tunnel: GRE, Addr: addr("198.18.0.2"), Port: 9000, Key: 7, HasKey: true},
		"gre,key=0x10":                        {Tunnel: GRE, Everything: true, Key: 16, HasKey: true},
		"gre,key=010":                         {Tunnel: GRE, Everything: true, Key: 10, HasKey: true},
		"erspan,src=fd00::/8":                 {Tunnel: ERSPAN, Everything: true, Src: prefix("fd00::/8")},
		"erspan/udp:*,key=0":                  {Tunnel: ERSPAN, AnyPort: true, HasKey: true},
	} {
		if got, err := Parse(text); err != nil || got != want {
			t.Errorf("Parse(%q) = %#v, %v; want %#v", text, got, err, want)
		}
	}
}

func TestParseNamesTheFix(t *testing.T) {
	for text, want := range map[string]string{
		"":                             "want udp:",
		"9000":                         "want udp:",
		"tcp:80":                       "want udp:",
		"gre/erspan/udp:1":             "want udp:",
		"udp:0":                        "1 to 65535",
		"udp:65536":                    "1 to 65535",
		"udp:9-8":                      "lower to the higher",
		"udp:0-8":                      "1 to 65535",
		"udp:8-":                       "5000-5010",
		"udp:1-2-3":                    "5000-5010",
		"gre,port=4789":                "vxlan or geneve",
		"vxlan,port=0":                 "1 to 65535",
		"vxlan,key=16777216":           "VNI, from 0 to 16777215",
		"udp:9,tile=-1":                "from 0",
		"udp:+1":                       "1 to 65535",
		"udp:fd00::2:9":                "[fd00::2]",
		"udp:localhost:9":              "not an address",
		"udp:[fe80::1%eth0]:9":         "zone",
		"udp:[::ffff:198.18.0.1]:9":    "without ::ffff:",
		"udp:9,key=1":                  "needs a tunnel",
		"udp:9,vlan=4095":              "1 to 4094",
		"udp:9,vlan=1,vlan=2":          "twice",
		"udp:9,10":                     "a rule for each",
		"vxlan,vni=7":                  "key=N",
		"geneve:6081":                  "geneve,port=6081",
		"udp:9,udp:10":                 "unknown option",
		"udp:9,src=198.18.0.1/24":      "use 198.18.0.0/24",
		"udp:0.0.0.0:9,src=fd00::/8":   "both be IPv4",
		"udp:9,if=":                    "must name an interface",
		"udp:9,if=..":                  "must name an interface",
		"udp:9,if=eth0:1":              "colon",
		"udp:9,if=eth 0":               "space",
		"udp:9,if=sixteen-bytes-ab":    "at most 15",
		"udp:9,if=a,IF=b":              "twice",
		"erspan,key=1024":              "0 to 1023",
		"gre,key=4294967296":           "4294967295",
		strings.Repeat("udp:9000", 40): "limit",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%q): error %v, want one with %q", text, err, want)
		}
	}
	if (Rule{}).Validate() == nil {
		t.Error("the zero Rule is valid")
	}
	if (Rule{Port: 9, Interface: "a,vlan=1"}).Validate() == nil {
		t.Error("a name that the text form cannot hold is valid")
	}
}

func TestOverlaps(t *testing.T) {
	for _, c := range []struct {
		a, b string
		want bool
	}{
		{"udp:1", "udp:1", true},
		{"udp:1", "udp:2", false},
		{"udp:1", "udp:*", true},
		{"udp:1", "gre/udp:1", false},
		{"udp:1", "udp:198.18.0.1:1", true},
		{"udp:198.18.0.2:1", "udp:198.18.0.1:1", false},
		{"udp:0.0.0.0:1", "udp:[::]:1", false},
		{"udp:0.0.0.0:1", "udp:1,src=fd00::/8", false},
		{"udp:1,src=198.18.0.0/24", "udp:1,src=198.18.1.0/24", false},
		{"udp:1,src=198.18.0.0/15", "udp:1,src=198.18.1.0/24", true},
		{"udp:1,vlan=1", "udp:1,vlan=2", false},
		{"udp:1,vlan=1", "udp:1", true},
		{"gre", "gre/udp:1", true},
		{"gre,src=198.18.0.1", "gre/udp:1,src=198.18.0.2", true},
		{"gre,key=1", "gre/udp:1,key=2", false},
		{"gre", "erspan", false},
		{"udp:1-5", "udp:5-9", true},
		{"udp:1-5", "udp:6-9", false},
		{"udp:1-5", "udp:3", true},
		{"udp:1,tile=0", "udp:1,tile=1", true},
		{"vxlan", "udp:4789", true},
		{"vxlan/udp:9", "udp:4000-5000,src=fd00::/8", true},
		{"vxlan/udp:9", "udp:9", false},
		{"vxlan,port=8472", "udp:4789", false},
		{"vxlan,port=8472", "vxlan", false},
		{"vxlan,src=198.18.0.1", "udp:4789,src=198.18.0.2", false},
		{"vxlan/udp:9,src=198.18.0.1", "udp:4789,src=198.18.0.2", true},
		{"vxlan", "geneve", false},
		{"vxlan/udp:1", "geneve/udp:2,port=4789", true},
		{"vxlan,key=1", "geneve,port=4789,key=2", false},
		{"vxlan", "gre", false},
		{"udp:*", "gre", false},
		{"udp:1,if=a", "udp:1,if=A", false},
		{"udp:1,if=a", "udp:1,if=a", true},
		{"udp:1,if=a", "udp:1", true},
		{"gre,if=a", "gre/udp:1,if=b", false},
	} {
		a, b := MustParse(c.a), MustParse(c.b)
		if a.Overlaps(b) != c.want || b.Overlaps(a) != c.want {
			t.Errorf("%v and %v: want overlap %v both ways", a, b, c.want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"udp:9", "gre/udp:[fd00::1]:*,src=fd00::/8,vlan=5,key=0x7", "erspan,src=198.18.0.1", "udp:*,if=Eth0.5",
		"vxlan/udp:5-7,port=8472,key=9,tile=2", "geneve,port=6081"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var r, again Rule
		if r.UnmarshalText([]byte(text)) != nil {
			return
		}
		written, err := r.MarshalText()
		if err != nil || again.UnmarshalText(written) != nil || again != r || !r.Overlaps(r) {
			t.Fatalf("%q became %q (%v), then %v", text, written, err, again)
		}
	})
}
