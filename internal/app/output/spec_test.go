package output

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

var canonical = map[string]string{
	"json:-,queue=2000kB": "json,queue=2MB", "json:a,b,queue=2MB": "json:a,b,queue=2MB",
	"count": "count", "echo": "echo", "json": "json", "json:-": "json", "json:a,b": "json:a,b", "pcap:-,decap": "pcap:-,decap",
	"udp:[::ffff:127.0.0.1]:02055":                           "udp:127.0.0.1:2055",
	"udp:B.example:2+a.example:1,queue=32MiB":                "udp:a.example:1+b.example:2",
	"udp:[FF02:0::1]:5,interface=eth1,ttl=0,keep-source":     "udp:[ff02::1]:5,keep-source,ttl=0,interface=eth1",
	"pcap:a:b,keep=3,rotate-time=3600s,rotate-size=100000kb": "pcap:a:b,rotate-size=100MB,rotate-time=1h,keep=3",
	"count,name=x,rate=05,sample=1":                          "count,rate=5,name=x", "json:a,b,sample=3": "json:a,b,sample=3",
	"udp:a:1,failover,probe=http:080,mtu=1400,dscp=keep,bypass": "udp:a:1,bypass,dscp=keep,mtu=1400,probe=http:80/,failover",
	"count,rate=150k": "count,rate=150000", "count,rate=1.5M": "count,rate=1500000",
	"pcap:f,queue=65536KiB,overwrite": "pcap:f,overwrite,queue=64MiB",
}

func TestCanonicalText(t *testing.T) {
	for text, want := range canonical {
		if s, err := Parse(text); err != nil || s.String() != want {
			t.Errorf("Parse(%q) = %v, %v; want %s", text, s, err, want)
		}
	}
}

func TestParseErrorsNameTheFix(t *testing.T) {
	for text, want := range map[string]string{
		"": "want one of count, ", "tcp:a:1": "udp:HOST:PORT", "count:": "want count", "echo:x": "want echo", "json:": "json[:FILE]",
		"udp": "udp:HOST:PORT", "udp:2055": "udp:HOST:PORT", "udp::2055": "udp:HOST:PORT", "udp:::1:2055": "[::1]", "udp:a:1+": "udp:HOST:PORT",
		"count,x": "count takes sample=N, rate=PPS, name=NAME", "json,x": "json takes rotate-size=", "udp:a:0": "1 to 65535", "udp:a:65536": "1 to 65535", "udp:10.1.2:5": "neither", "udp:a:1+A:01": "twice",
		"udp:[fe80::1%eth0]:5": "interface=eth0", "udp:[fe80::1]:5": "interface=IF", "udp:239.1.1.1:5,keep-source": "interface=IF",
		"udp:a:1,ttl=256": "0 to 255", "udp:127.0.0.1:1,ttl=0": "multicast", "udp:a:1,ttl": "ttl=N", "udp:a:1,ttl=1,ttl=2": "twice",
		"udp:a:1,decap": "udp takes keep-source", "udp:a:1,keep-source=no": "as keep-source", "udp:a:1,queue=1": "1MB to 4GiB",
		"pcap": "pcap:FILE", "pcap:dir/": "pcap:FILE", "pcap:f,keep=2": "needs rotate", "pcap:-,rotate-time=1h": "name a file",
		"pcap:f,rotate-time=15": "15m", "pcap:f,rotate-size=big": "100MB", "pcap:f,rotate-size=1MB,overwrite": "leave out",
		"udp:a:1,dscp=64": "0 to 63, or keep", "udp:a:1,mtu=576": "1280", "udp:a:1,failover": "needs probe=", "udp:a:1,probe=80": "tcp:PORT",
		"udp:239.1.1.1:1,probe=tcp:1": "cannot be probed", "echo,sample=0": "1 to", "echo,rate=0": "1 to", "echo,name=\x1b[0m": "printable",
		"udp:a:1" + strings.Repeat("+a:1", 256): "at most 256",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%q): %v; want an error with %q", text, err, want)
		}
	}
}

func TestHelpNamesEverything(t *testing.T) {
	kindNames, optionNames := Vocabulary()
	for _, name := range kindNames {
		if !strings.Contains(Help, "\n"+name) {
			t.Errorf("Help lacks %s", name)
		}
	}
	for _, name := range optionNames {
		if !strings.Contains(Help, ","+name) {
			t.Errorf("Help lacks %s", name)
		}
	}
}

func FuzzParse(f *testing.F) {
	for text := range canonical {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, err := Parse(text)
		if err != nil {
			return
		}
		if again, err := Parse(s.String()); again != s || err != nil {
			t.Fatalf("%q is written %q, which reads as %v, %v", text, s, again, err)
		}
	})
}

func TestCheck(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.Sh(t, "ip address add 198.18.0.2/32 dev lo")
	t.Chdir(t.TempDir())
	if err := errors.Join(os.WriteFile("old", nil, 0o600), os.Link("old", "hard"), os.Symlink(".", "here")); err != nil {
		t.Fatal(err)
	}
	fine := [2]int{-1, -1}
	for config, want := range map[string][2]int{ // flows of a rule and its outputs
		"udp:1 count udp:127.0.0.1:1":     {0, 1},
		"udp:1 udp:127.9.9.9:1":           {0, 0},
		"udp:1 udp:localhost:1":           {0, 0},
		"udp:1 udp:[::1]:1":               {0, 0},
		"udp:1 udp:198.18.0.2:1":          {0, 0},
		"udp:127.0.0.1:1 udp:0.0.0.0:1":   {0, 0},
		"udp:* udp:127.0.0.1:2":           {0, 0},
		"udp:1 udp:239.1.1.1:1":           {0, 0},
		"udp:239.1.1.1:1 udp:239.1.1.1:1": {0, 0},

		"udp:1 udp:198.18.0.9:1+127.0.0.1:1":                                  {0, 0},
		"udp:1,src=198.18.7.0/24 udp:127.0.0.1:1,keep-source":                 {0, 0},
		"udp:1 udp:127.0.0.1:2; udp:2 udp:127.0.0.1:3; udp:3 udp:127.0.0.1:2": {2, 0},
		"udp:1 udp:127.0.0.1:2 udp:127.0.0.1:3; udp:2 udp:127.0.0.1:3; udp:3": fine,

		"udp:5-9 udp:127.0.0.1:7":  {0, 0},
		"udp:5-9 udp:127.0.0.1:10": fine,

		"udp:1 udp:198.18.0.9:1":                  fine,
		"udp:198.18.0.2:1 udp:127.0.0.1:1":        fine,
		"udp:0.0.0.0:1 udp:[::1]:1":               fine,
		"udp:239.1.1.1:1 udp:239.1.1.2:1":         fine,
		"gre/udp:1 udp:127.0.0.1:1":               fine,
		"udp:1,src=198.18.7.0/24 udp:127.0.0.1:1": fine,

		"udp:1 json pcap:a; udp:2 json pcap:a pcap:b":               fine,
		"udp:1 json:/dev/null pcap:/dev/null":                       fine,
		"udp:1 json; udp:2 count pcap:-":                            {1, 1},
		"udp:1 json pcap:/dev/stdout":                               {0, 1},
		"udp:1 json json":                                           {0, 1},
		"udp:1 pcap:a pcap:here/a,decap":                            {0, 1},
		"udp:1 json:old json:hard":                                  {0, 1},
		"udp:1 json:a pcap:" + testutil.Must(filepath.Abs("././a")): {0, 1},
	} {
		flows := flowsOf(strings.Split(config, ";")...)
		err, got := Check(flows), fine
		if blamed, ok := errors.AsType[*CheckError](err); ok {
			got = [2]int{blamed.Flow, blamed.Output}
		}
		if got != want || (err == nil) != (want == fine) {
			t.Errorf("%s: blames %v (%v); want %v", config, got, err, want)
		}
	}
}
