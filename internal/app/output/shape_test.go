package output

import (
	"bytes"
	"io"
	"slices"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func TestSamplingKeepsTheFirstAndEveryNth(t *testing.T) {
	frames := framesOf(testframe.Spec{}, testutil.Numbered(0, 1000, 20))
	var stdout bytes.Buffer
	out := open(t, "pcap:-,sample=7", Env{Stdout: &stdout})
	give(t, out, frames...)
	s := finish(t, out, len(frames))
	var want [][]byte
	for run := range slices.Chunk(frames, 7) {
		want = append(want, run[0])
	}
	got, _ := readFrames(t, stdout.Bytes())
	sameFrames(t, got, want)
	if s.Sent != 143 || s.Skipped["sample"] != 857 {
		t.Errorf("%+v", s)
	}
}

func TestEveryKindCanBeShaped(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	listen(t, "127.0.0.1:1")
	// The packets come a nanosecond apart, so a replay's rate passes only its burst.
	for _, text := range []string{"count", "verify", "echo", "json", "pcap:-", "udp:127.0.0.1:1"} {
		out := open(t, text+",sample=2,rate=100", Env{Stdout: io.Discard, Lossless: true})
		give(t, out, bulk(100, 30)...)
		if s := finish(t, out, 100); s.Sent != 10 || s.Skipped["sample"] != 50 || s.Skipped["rate"] != 40 {
			t.Errorf("%s: %+v", text, s)
		}
	}
}

func TestNames(t *testing.T) {
	if name := testutil.Must(Parse("udp:a:1,name=core 1")).Name(); name != "core 1" {
		t.Errorf("the name is %q", name)
	}
	for _, config := range []string{"udp:1 json,name=a echo,name=a", "udp:1 echo verify,name=echo"} {
		if err := Check(flowsOf(config)); err == nil || !strings.Contains(err.Error(), "a name of its own") {
			t.Errorf("%s: %v", config, err)
		}
	}
}

func TestALongPoolIsAskedForAName(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	text := "udp:127.0.0.1:1"
	for _, port := range "23456789" {
		text += "+127.0.0.1:2000" + string(port)
	}
	for option, want := range map[string]int{"": 1, ",name=pool": 0} {
		core, logs := observer.New(zap.WarnLevel)
		open(t, text+option, Env{Log: zap.New(core)})
		warnings := Warnings(t.Context(), flowsOf("udp:9000 "+text+option))
		if logs.FilterMessageSnippet("name=").Len() != want || len(warnings) != want {
			t.Errorf("with %q: logged %v, and check warns %v", option, logs.All(), warnings)
		}
	}
}
