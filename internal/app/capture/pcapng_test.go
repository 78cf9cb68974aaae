package capture

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"math/big"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/millrace-io/millrace/internal/testutil"
)

// blocks builds pcapng blocks in one byte order.
type blocks struct{ binary.ByteOrder }

var little, bigEndian = blocks{binary.LittleEndian}, blocks{binary.BigEndian}

// fields pads what it encodes to whole words.
func (b blocks) fields(values ...any) (data []byte) {
	for _, v := range values {
		data = testutil.Must(binary.Append(data, b.ByteOrder, v))
	}
	return append(data, make([]byte, -len(data)&3)...)
}

func (b blocks) block(blockType uint32, values ...any) []byte {
	body := b.fields(values...)
	length := uint32(len(body) + 12)
	return b.fields(blockType, length, body, length)
}

func (b blocks) section(major, minor uint16) []byte {
	return b.block(0x0a0d0d0a, uint32(0x1a2b3c4d), major, minor, int64(-1))
}

func (b blocks) device(link layers.LinkType, c clock) []byte {
	return b.block(1, uint16(link), uint16(0), uint32(0), b.fields(uint16(9), uint16(1), c.resolution), uint16(14), uint16(8), c.offset, uint32(0))
}

func (b blocks) packet(index uint32, ticks uint64, data []byte) []byte {
	return b.block(6, index, uint32(ticks>>32), uint32(ticks), uint32(len(data)), uint32(len(data)), data)
}

func (b blocks) start(link layers.LinkType) []byte {
	return slices.Concat(b.section(1, 0), b.device(link, clock{resolution: 9}))
}

// everyBlock has three packets, each with the sample and its time.
func (b blocks) everyBlock() []byte {
	ticks, size := uint64(info.Timestamp.UnixNano()), uint32(len(sample))
	return slices.Concat(b.section(1, 2), b.device(1, clock{resolution: 9}), b.block(0xbad, []byte("skipped")),
		b.block(2, uint16(0), uint16(7), uint32(ticks>>32), uint32(ticks), size, size, sample),
		b.block(3, size, sample), b.packet(0, ticks, sample))
}

func TestEveryBlockInBothOrders(t *testing.T) {
	if n, err := readAll(t, slices.Concat(little.everyBlock(), bigEndian.everyBlock())); n != 6 || err != io.EOF {
		t.Errorf("%d frames and %v", n, err)
	}
}

func TestSimplePacketWithNoTimeBeforeIt(t *testing.T) {
	file := slices.Concat(little.section(1, 0), little.block(1, uint32(1), uint32(21)), little.block(3, uint32(len(sample)), sample[:21]))
	frame, at, err := testutil.Must(NewReader(bytes.NewReader(file))).Next()
	if err != nil || !bytes.Equal(frame, sample[:21]) || !at.Equal(time.Unix(0, 0)) {
		t.Errorf("%x at %v, %v", frame, at, err)
	}
}

func TestEveryResolutionIsExact(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	second := big.NewInt(1e9)
	for resolution := range 256 {
		base := big.NewInt([]int64{10, 2}[resolution>>7])
		perSecond := base.Exp(base, big.NewInt(int64(resolution&127)), nil)
		for _, offset := range []int64{0, 1700000000, -1000, math.MinInt64, math.MaxInt64} {
			for shift := range 64 {
				ticks := random.Uint64() >> shift
				want := new(big.Int).SetUint64(ticks)
				want.Mul(want, second).Div(want, perSecond).Add(want, new(big.Int).Mul(big.NewInt(offset), second))
				fits := want.Sign() >= 0 && want.Cmp(big.NewInt((maxSeconds+1)*1e9)) < 0
				if at, ok := (clock{byte(resolution), offset}).time(ticks); ok != fits || ok && at.UnixNano() != want.Int64() {
					t.Fatalf("resolution %#x, offset %d, %d ticks: %v, %v, want %v ns", resolution, offset, ticks, at, ok, want)
				}
			}
		}
	}
}

func TestPcapngRefusals(t *testing.T) {
	for want, rest := range map[string][]byte{
		"version 2.0":           little.section(2, 0),
		"version 1.1":           little.section(1, 1),
		"over 65536 interfaces": bytes.Repeat(little.block(1, uint32(1), uint32(0)), maxInterfaces),
		"limit is 16 MiB":       little.fields(uint32(6), uint32(500e6)),
		"only 12 bytes":         little.block(6),
		"ends with 16":          little.fields(uint32(99), uint32(12), uint32(16)),
		"interface 1":           little.packet(1, 0, sample),
		"interface 0":           slices.Concat(little.section(1, 0), little.block(3, uint32(0))),
		"packet of 9 bytes":     little.block(3, uint32(9)),
		"option is longer":      little.block(1, uint64(1), uint16(2), uint16(9)),
		"option has 0 bytes":    little.block(1, uint64(1), uint16(14), uint16(0)),
		"1970 to 2262":          little.packet(0, math.MaxUint64, sample),
		"byte-order mark":       little.block(0x0a0d0d0a, make([]byte, 16)),
	} {
		if _, err := readAll(t, slices.Concat(little.start(1), rest)); !strings.Contains(err.Error(), want) {
			t.Errorf("%v, want %q", err, want)
		}
	}
}

// linkFiles returns captures that each hold the sample's IP packet.
func linkFiles() (files [][]byte) {
	ip := sample[14:]
	for _, b := range []blocks{little, bigEndian} {
		nflog := slices.Concat([]byte{2, 0, 0, 0}, b.fields(uint16(7), uint16(10), []byte("hi\x00")), b.fields(uint16(4+len(ip)), uint16(9), ip))
		files = append(files, slices.Concat(b.start(239), b.packet(0, 0, nflog)))
	}
	for header, link := range map[string]layers.LinkType{"\xff\x03\x00\x21": 50, "\x0f\x00\x08\x00": 50, "\xff\x03\x21": 9, "\x00\x21": 9, "\x21": 9} {
		files = append(files, slices.Concat(little.start(link), little.packet(0, 0, append([]byte(header), ip...))))
	}
	return files
}

func TestPPPAndNFLOG(t *testing.T) {
	for _, file := range linkFiles() {
		if frame, _, err := testutil.Must(NewReader(bytes.NewReader(file))).Next(); err != nil || !bytes.Equal(frame[12:], sample[12:]) {
			t.Errorf("%x: %x, %v", file, frame, err)
		}
	}
}

func agreesWithTshark(t *testing.T, path string) {
	t.Helper()
	testutil.NeedTool(t, "tshark")
	want, err := exec.Command("tshark", "-n", "-r", path, "-T", "fields", "-e", "frame.time_epoch").Output()
	testutil.Check(t, err)
	r := testutil.Must(NewReader(bytes.NewReader(testutil.Must(os.ReadFile(path)))))
	for i, line := range strings.Fields(string(want)) {
		_, at, err := r.Next()
		if got := fmt.Sprintf("%d.%09d", at.Unix(), at.Nanosecond()); err != nil || got != line {
			t.Errorf("%s, frame %d: %s, %v; tshark has %s", path, i+1, got, err, line)
		}
	}
	if _, _, err := r.Next(); err != io.EOF {
		t.Errorf("%s, after tshark's last frame: %v", path, err)
	}
}

func TestResolutionsAgreeWithTshark(t *testing.T) {
	file := little.section(1, 0)
	for i, resolution := range []byte{0, 3, 6, 9, 10, 0x80, 0x8a, 0x94, 0xa0} {
		ticks := uint64(0x6553f100fedcba98)
		if resolution < 9 || resolution >= 0x80 && resolution < 0xa0 {
			ticks >>= 33
		}
		file = slices.Concat(file, little.device(1, clock{resolution, 1000}), little.packet(uint32(i), ticks, sample))
	}
	path := filepath.Join(t.TempDir(), "times.pcapng")
	testutil.Check(t, os.WriteFile(path, file, 0o600))
	agreesWithTshark(t, path)
}

func TestPublicCapturesAgreeWithTshark(t *testing.T) {
	paths := testutil.Must(filepath.Glob(filepath.Join(testutil.Shared(t, "captures"), "*.pcap*")))
	if len(paths) == 0 {
		t.Fatal("no captures")
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			t.Parallel()
			agreesWithTshark(t, path)
		})
	}
}

func FuzzPcapng(f *testing.F) {
	for _, file := range append(linkFiles(), little.everyBlock(), bigEndian.everyBlock()) {
		f.Add(file[4:])
	}
	f.Fuzz(func(t *testing.T, rest []byte) {
		r, err := NewReader(bytes.NewReader(append([]byte("\x0a\x0d\x0d\x0a"), rest...)))
		for total := 0; err == nil; total += blockFraming {
			var frame []byte
			var at time.Time
			frame, at, err = r.Next()
			if err == nil && (total > len(rest) || len(frame) > len(rest) || at.UnixNano() < 0) {
				t.Fatalf("%d bytes at %v, from a file of %d", len(frame), at, len(rest))
			}
		}
	})
}
