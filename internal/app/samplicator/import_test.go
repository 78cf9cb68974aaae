package samplicator

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/app/config"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/testutil"
)

func load(t *testing.T, text string, o Options) ([]daemon.Flow, []string) {
	t.Helper()
	result, err := Import("f", []byte(text), o)
	testutil.Check(t, err)
	return testutil.Must(config.Parse("m", []byte(result.TOML), config.Flags{})).Flows, result.Warnings
}

func TestForms(t *testing.T) {
	for _, c := range []struct {
		text          string
		o             Options
		want, warning string
	}{
		{text: "198.18.0.1:198.18.1.1", want: "[udp:2000,src=198.18.0.1/32] [udp:198.18.1.1:2000]"},
		{text: "\ufeff# c\r\n\t198.18.0.0/255.255.255.0 : Host/9/10,3# d\r\n", want: "[udp:2000,src=198.18.0.0/24] [udp:host:9,ttl=3,sample=10]"},
		{text: "[fd00::]/64: [fd00::1]/7-8/1 fd00::2/9+1,5", want: "[udp:2000,src=fd00::/64] [udp:[fd00::1]:7 udp:[fd00::1]:8 udp:[fd00::2]:9,ttl=5]"},
		{text: "[::]/0: a/domain", o: Options{Port: "9", Spoof: true, IPv4: true}, want: "[udp:0.0.0.0:9] [udp:a:53,keep-source]"},
		{text: "0.0.0.0: a/1/,9", o: Options{Address: "::", Receivers: []string{"b"}}, want: "[udp:2000] [udp:b:2000 udp:a:1,ttl=9]"},
		{text: "198.18.0.1: a b\n[fd00::1]: b a", want: "[udp:2000,src=198.18.0.1/32 udp:2000,src=fd00::1/128] [udp:a:2000 udp:b:2000]"},
		{text: "0.0.0.0/8: a", want: "[udp:2000] [udp:a:2000]", warning: "f:1: 0.0.0.0/8 takes every sender"},
		{text: "0.0.0.0/0: a\n198.18.0.1/24: b", want: "[udp:2000] [udp:a:2000]", warning: "f:2: left out, as samplicator matches nothing"},
		{text: "0.0.0.0/0: a\n198.18.0.1:", want: "[udp:2000] [udp:a:2000]", warning: "f:2: left out, as it has no receiver"},
		{text: "0.0.0.0/0: a\n[fd00::1]: b", o: Options{Address: "198.18.0.2"}, want: "[udp:198.18.0.2:2000] [udp:a:2000]", warning: "f:2: left out"},
		{text: "0.0.0.0/0: a\n[::]/0: a", want: "[udp:2000] [udp:a:2000]", warning: "f:2: udp:a:2000 already gets these packets, from f:1"},
	} {
		flows, warnings := load(t, c.text, c.o)
		got := strings.NewReplacer("/32", "", "/128", "").Replace(fmt.Sprint(flows[0].AllRules(), flows[0].Outputs))
		if want := strings.NewReplacer("/32", "", "/128", "").Replace(c.want); got != want || len(flows) != 1 {
			t.Errorf("%q gives %d flows, and %s; want %s", c.text, len(flows), got, want)
		}
		if got := strings.Join(warnings, "\n"); !strings.HasPrefix(got, c.warning) || (got == "") != (c.warning == "") {
			t.Errorf("%q warns %q, want %q", c.text, got, c.warning)
		}
	}
}

func TestErrorsNameTheLine(t *testing.T) {
	for line, want := range map[string]string{
		"198.18.0.1 a":                "no colon",
		"198.18.0.0/255.0.255.0: a":   "has gaps",
		"198.18.0.0/33: a":            "from 0 to 32",
		"router: a":                   "no host names",
		"fd00::1: a":                  "needs brackets",
		"[fd00::1: a":                 "has no ]",
		"198.18.0.1: a:2055":          "want HOST",
		"198.18.0.1: a,bypass":        "want HOST",
		"198.18.0.1: a+b/1":           "want HOST",
		"198.18.0.1: a/":              "the port",
		"198.18.0.1: a/9-8":           "the last port",
		"198.18.0.1: a/65535+2":       "the count",
		"198.18.0.1: a/1-65535":       "over 1024 receivers",
		"198.18.0.1: a/1+1024":        "over 1024 receivers",
		"198.18.0.1: a/1/0":           "the frequency",
		"198.18.0.1: a/1/1,256":       "the TTL",
		"198.18.0.1: 198.18.1/1":      "neither an address nor",
		"127.0.0.0/8: 127.0.0.1/2000": "loop",
	} {
		_, err := Import("f", []byte("0.0.0.0/0: z\n\n"+line), Options{})
		if err == nil || !regexp.MustCompile(`^f:3: .*`+want).MatchString(err.Error()) {
			t.Errorf("%q gives %v, want %q", line, err, want)
		}
	}
}

// The classifier, on the result, must pick a flow whose outputs are the receivers of every matching line.
func TestEveryMatchingLineApplies(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	address := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, 0, byte(n)}) }
	for range 40 {
		var text string
		want := map[netip.Addr]map[string]bool{}
		for range 1 + random.IntN(12) {
			prefix := netip.PrefixFrom(address(random.IntN(32)), 27+random.IntN(6)).Masked()
			if random.IntN(12) == 0 {
				prefix = netip.MustParsePrefix("0.0.0.0/0")
			}
			port := 1 + random.IntN(6)
			text += fmt.Sprintf("%v: 198.18.1.1/%d\n", prefix, port)
			for n := range 40 {
				if addr := address(n); prefix.Contains(addr) {
					if want[addr] == nil {
						want[addr] = map[string]bool{}
					}
					want[addr][fmt.Sprint("udp:198.18.1.1:", port)] = true
				}
			}
		}
		flows, _ := load(t, text, Options{})
		var entries []classify.Entry
		for i, f := range flows {
			for _, rule := range f.AllRules() {
				entries = append(entries, classify.Entry{Rule: rule, Flow: uint16(i)})
			}
		}
		table := classify.New(entries)
		for n := range 40 {
			var got string
			if i, ok := table.Find(&classify.Datagram{Src: address(n), Dst: address(99), Port: defaultPort}); ok {
				got = setKey(flows[i].Outputs)
			}
			if want := strings.Join(slices.Sorted(maps.Keys(want[address(n)])), " "); got != want {
				t.Fatalf("%v goes to %q, want %q, by\n%s", address(n), got, want, text)
			}
		}
	}
}

func FuzzImport(f *testing.F) {
	f.Add("198.18.0.0/255.255.0.0: 198.18.1.1/9995/10,32 a/7000-7002\n198.18.0.1: b # c\n", true)
	f.Add("[fd00::]/64: [fd00::1]/7+2\n[::ffff:198.18.0.0]/120:[::1]\n0.0.0.0/0:a/1,2", false)
	located := regexp.MustCompile(`^f(:\d+)?: |over 4 MiB`)
	f.Fuzz(func(t *testing.T, text string, spoof bool) {
		// Import itself parses its result, and an error about that has no line.
		if _, err := Import("f", []byte(text), Options{Spoof: spoof}); err != nil && !located.MatchString(err.Error()) {
			t.Errorf("no line in %q", err)
		}
	})
}
