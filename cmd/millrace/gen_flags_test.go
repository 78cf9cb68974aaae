package main

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/millrace-io/millrace/internal/app/gen"
	"github.com/millrace-io/millrace/internal/testutil"
)

func FuzzParseRate(f *testing.F) {
	for text, want := range map[string]uint64{"0": 0, "1": 1, "150k": 150_000, "14.88M": 14_880_000, "1e6": 1_000_000, "1000M": gen.MaxRate} {
		if got, err := parseRate(text); got != want || err != nil {
			f.Errorf("%s is %d, want %d: %v", text, got, want, err)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		rate, err := parseRate(text)
		if again, _ := parseRate(strconv.FormatUint(rate, 10)); err == nil && (rate > gen.MaxRate || again != rate) {
			t.Fatalf("%q is %d, and then %d", text, rate, again)
		}
	})
}

func TestGenTunnelFlags(t *testing.T) {
	for args, want := range map[string]string{
		"--vxlan 198.18.0.2 --key 7":       "{vxlan 198.18.0.2 0 7 true",
		"--geneve [fd00::2]:7000":          "{geneve fd00::2 7000 0 false",
		"--gre fd00::2 --key 0":            "{gre fd00::2 0 0 true",
		"--gre 198.18.0.2:1":               "with no port",
		"--vxlan 198.18.0.2:0":             "must be an IP address",
		"--gre fd00::2 --vxlan fd00::2":    "only one of",
		"--key 7":                          "--key needs",
		"--gre fd00::2 --inner-mac x":      "--inner-mac needs",
		"--vxlan fd00::2 --inner-mac 02:1": "an Ethernet address",
	} {
		var f genFlags
		flags := pflag.NewFlagSet("gen", pflag.ContinueOnError)
		f.register(flags)
		testutil.Check(t, flags.Parse(strings.Fields(args)))
		tunnel, err := f.tunnel()
		got := fmt.Sprint(tunnel)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: %s, want %s", args, got, want)
		}
	}
}
