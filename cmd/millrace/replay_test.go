package main

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

type row struct {
	Time     time.Time
	Encap    string
	Src, Dst netip.AddrPort
	Len      int
	Payload  []byte
	UDP      *bool
	Tunnel   *struct {
		Src, Dst netip.Addr
		Key      *uint32
	}
}

// String gives the columns of the captures' tables that a row has.
func (r row) String() string {
	return fmt.Sprintf("%s %v %d %v %d %d %.8x", r.Encap, r.Src.Addr(), r.Src.Port(), r.Dst.Addr(), r.Dst.Port(), r.Len, sha256.Sum256(r.Payload))
}

type replayed struct {
	outcome
	rows []row
	daemon.Summary
	replayCounts
}

// replay also checks that every frame is accounted for.
func replay(t *testing.T, args ...string) (r replayed) {
	t.Helper()
	r.outcome = millrace(t, append([]string{"replay", "--output", "json", "--summary", "-"}, args...)...)
	lines := slices.Collect(strings.Lines(r.stdout))
	if len(lines) == 0 || json.Unmarshal([]byte(lines[len(lines)-1]), &r) != nil {
		t.Fatalf("no summary: %+v", r.outcome)
	}
	r.rows = make([]row, len(lines)-1)
	for i := range r.rows {
		if err := json.Unmarshal([]byte(lines[i]), &r.rows[i]); err != nil {
			t.Fatal(err)
		}
	}
	if r.Delivered != uint64(len(r.rows)) || r.Frames != r.Delivered+total(r.Drops)+total(r.Skipped) {
		t.Errorf("%d rows, but %s", len(r.rows), lines[len(lines)-1])
	}
	return r
}

func (r replayed) expect(t *testing.T, status int, want []string) {
	t.Helper()
	got := make([]string, len(r.rows))
	for i, row := range r.rows {
		got[i] = row.String()
	}
	if r.status != status || !slices.Equal(got, want) {
		t.Errorf("status %d and rows\n%s\nwant %d and\n%s\n%s", r.status, strings.Join(got, "\n"), status, strings.Join(want, "\n"), r.stderr)
	}
}

func TestReplayPublicCaptures(t *testing.T) {
	captures, _ := filepath.Glob(filepath.Join(testutil.Shared(t, "captures"), "*.pcap*"))
	if len(captures) == 0 {
		t.Fatal("no captures")
	}
	for _, path := range captures {
		t.Run(filepath.Base(path), func(t *testing.T) {
			table, err := os.ReadFile(strings.TrimSuffix(path, filepath.Ext(path)) + ".tsv")
			if err != nil {
				t.Fatal(err)
			}
			var all, good, badIP []string
			for line := range strings.Lines(string(table)) {
				if frames, ok := strings.CutPrefix(strings.TrimSpace(line), "# bad_ip_checksum="); ok {
					badIP = strings.Split(frames, ",")
				} else if f := strings.Fields(line); f[0] != "#" {
					if all = append(all, strings.Join(f[1:8], " ")); f[8] != "bad" && !slices.Contains(badIP, f[0]) {
						good = append(good, all[len(all)-1])
					}
				}
			}
			replay(t, path, "--checksums", "ignore").expect(t, 0, all)
			verified := replay(t, path)
			if verified.expect(t, 0, good); strings.Contains(verified.stderr, "--checksums ignore") != (len(good) < len(all)) {
				t.Errorf("%d of %d rejected, and the log says:\n%s", len(all)-len(good), len(all), verified.stderr)
			}
		})
	}
}

const captureStep = 300*time.Hour + time.Nanosecond

var captureStart = time.Unix(0, 0) // which must not pass for no time

// madeCapture has the kinds that the public ones lack, many rings' worth.
func madeCapture(t *testing.T) (file []byte, want []string) {
	var b bytes.Buffer
	w := pcapgo.NewWriterNanos(&b)
	err := w.WriteFileHeader(1<<18, layers.LinkTypeEthernet)
	v6 := netip.MustParseAddr("fd00::2")
	kinds := []testframe.Spec{
		{Options: true}, {VLANs: []uint16{1, 2}}, {Tunnel: testframe.GRE, OuterDst: v6}, {Tunnel: testframe.GRE, Checksum: true, Key: 1, Sequence: true},
		{Tunnel: testframe.GREEthernet, OuterDst: v6, Dst: netip.AddrPortFrom(v6, 1), Options: true},
		{Tunnel: testframe.ERSPAN1}, {Tunnel: testframe.ERSPAN3}, {Tunnel: testframe.ERSPAN3Platform, Sequence: true},
	}
	specs := append(slices.Repeat(kinds, 200), testframe.Spec{Payload: make([]byte, 8972)}, testframe.Spec{Payload: make([]byte, 65507)},
		testframe.Spec{Dst: netip.AddrPortFrom(v6, 1), Payload: make([]byte, 65527)})
	for i, s := range specs {
		if s = s.Filled(); s.Payload == nil {
			s.Payload = fmt.Append(nil, i)
		}
		frame := s.Build()
		if err == nil {
			err = w.WritePacket(gopacket.CaptureInfo{Timestamp: captureStart.Add(time.Duration(i) * captureStep), CaptureLength: len(frame), Length: len(frame)}, frame)
		}
		encap := []string{"none", "gre", "gre-teb", "erspan"}[min(s.Tunnel, 3)]
		want = append(want, row{Encap: encap, Src: s.Src, Dst: s.Dst, Len: len(s.Payload), Payload: s.Payload}.String())
	}
	if err != nil {
		t.Fatal(err)
	}
	return b.Bytes(), want
}

func scratchFile(t *testing.T, content []byte) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, content, 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestReplayMadeCapture(t *testing.T) {
	file, want := madeCapture(t)
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	if _, err := w.Write(file); err != nil || w.Close() != nil {
		t.Fatal(err)
	}
	r := replay(t, scratchFile(t, zipped.Bytes()))
	r.expect(t, 0, want)
	for i, row := range r.rows {
		if !row.Time.Equal(captureStart.Add(time.Duration(i) * captureStep)) {
			t.Fatalf("row %d is at %v", i, row.Time)
		}
	}
	if r := replay(t, scratchFile(t, file), "--flow", "gre/udp:9000,key=1"); len(r.rows) != 200 {
		t.Errorf("%d rows for one kind", len(r.rows))
	}
	cut := replay(t, scratchFile(t, file[:len(file)-1]))
	if cut.expect(t, 1, want[:len(want)-1]); !cut.Cut || !strings.Contains(cut.stderr, "cut short") {
		t.Errorf("the cut was not reported: %s", cut.stderr)
	}
}

func TestReplayLeavesItsInputAlone(t *testing.T) {
	file, _ := madeCapture(t)
	path := scratchFile(t, file)
	millrace(t, "replay", path, "--output", "json:"+path).fails(t, 2, "the capture itself")
	millrace(t, "replay", path, "--summary", path).fails(t, 2, "the capture itself")
	millrace(t, "replay", path, "--output", "json:/dev/full").fails(t, 1, "no space left")
	if after, _ := os.ReadFile(path); !bytes.Equal(after, file) {
		t.Error("the capture changed")
	}
}
