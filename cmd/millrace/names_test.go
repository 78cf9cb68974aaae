package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/millrace-io/millrace/internal/testutil"
)

const hostileName, hostileNameShown = "a\x1b[2J\nforged\u009b\xff", `a\x1b[2J\nforged\u009b\xff`

func TestFileNamesStayText(t *testing.T) {
	path := filepath.Join(t.TempDir(), hostileName)
	testutil.Check(t, os.WriteFile(path, []byte("one = 1\ntwo = 2\n"), 0o600))
	for _, args := range [][]string{
		{"replay", path},
		{"replay", path + "/missing"},
		{"replay", path, "--summary", path + "/missing"},
		{"check", "--config", path},
		{"check", "--flow", "udp:9000", "--output", "json:" + path},
		{"run", "--flow", "udp:127.0.0.1:19000", "--duration", "1ms", "--output", "pcap:" + path + "/missing"},
	} {
		o := millrace(t, args...)
		all := o.stdout + o.stderr
		if !strings.Contains(all, hostileNameShown) || !utf8.ValidString(all) || strings.ContainsAny(all, "\x1b\u009b") || strings.Contains(all, "\nforged") {
			t.Errorf("%q printed %q", args, all)
		}
	}
}

func TestFileNamesStayTextInTheLog(t *testing.T) {
	var out testutil.Buffer
	log := testutil.Must((&logFlags{level: "info", format: "console"}).open(&out))
	log.Sugar().With("file", "\u009b").Warn(hostileName)
	if !strings.HasSuffix(out.String(), "\t"+hostileNameShown+"\t"+`{"file": "\u009b"}`+"\n") {
		t.Errorf("%q", out.String())
	}
}

func TestFileNamesThatDifferInInvalidBytesHaveTheirOwnMetrics(t *testing.T) {
	dir := testutil.Must(os.MkdirTemp("", "names"))
	t.Cleanup(func() { testutil.Check(t, os.RemoveAll(dir)) })
	testutil.Check(t, os.Chmod(dir, 0o777))
	d, get := asOrdinaryUser(t, "run", "--flow", "udp:127.0.0.1:19001", "--output", "json:"+dir+"/\xfe", "--output", "json:"+dir+"/\xff")
	page := get("/metrics")
	for _, name := range []string{`\\xfe`, `\\xff`} {
		if want := `millrace_output_packets_total{output="json:` + dir + "/" + name + `"} 0`; !strings.Contains(page, want) {
			t.Errorf("no %s in:\n%.1000s", want, page)
		}
	}
	d.Stop()
}
