package capture

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

var (
	sample = testframe.Spec{Payload: []byte("a payload that is not padded")}.Build()
	info   = gopacket.CaptureInfo{Timestamp: time.Unix(1700000000, 123456789), CaptureLength: len(sample), Length: len(sample)}
)

// files returns captures of three frames, and the offsets at which their records end.
func files(t testing.TB) (data map[string][]byte, ends map[string][]int) {
	var classic, next bytes.Buffer
	ends = map[string][]int{}
	pcap := pcapgo.NewWriterNanos(&classic)
	ng, err := pcapgo.NewNgWriter(&next, layers.LinkTypeEthernet)
	err = errors.Join(err, pcap.WriteFileHeader(65535, layers.LinkTypeEthernet))
	for range 3 {
		err = errors.Join(err, pcap.WritePacket(info, sample), ng.WritePacket(info, sample), ng.Flush())
		ends["pcap"], ends["pcapng"] = append(ends["pcap"], classic.Len()), append(ends["pcapng"], next.Len())
	}
	if err != nil {
		t.Fatal(err)
	}
	return map[string][]byte{"pcap": classic.Bytes(), "pcapng": next.Bytes()}, ends
}

func readAll(t testing.TB, file []byte) (n int, err error) {
	r, err := NewReader(bytes.NewReader(file))
	for ; err == nil; n++ {
		frame, at, err := r.Next()
		if err != nil {
			return n, err
		}
		if !bytes.Equal(frame, sample) || !at.Equal(info.Timestamp) {
			t.Fatalf("frame %d is %x at %v", n, frame, at)
		}
	}
	return 0, err
}

func TestEveryCutIsReported(t *testing.T) {
	data, ends := files(t)
	for format, file := range data {
		for size := ends[format][0]; size <= len(file); size++ {
			whole, clean := slices.BinarySearch(ends[format], size)
			want := ErrCut
			if clean {
				whole, want = whole+1, io.EOF
			}
			if n, err := readAll(t, file[:size]); n != whole || err != want {
				t.Errorf("%s cut to %d bytes: %d frames and %v, want %d and %v", format, size, n, err, whole, want)
			}
		}
	}
}

func TestGzip(t *testing.T) {
	data, _ := files(t)
	for format, file := range data {
		var zipped bytes.Buffer
		w := gzip.NewWriter(&zipped)
		if _, err := w.Write(file); err != nil || w.Close() != nil {
			t.Fatal(err)
		}
		if n, err := readAll(t, zipped.Bytes()); n != 3 || err != io.EOF {
			t.Errorf("%s: %d frames and %v", format, n, err)
		}
		if n, err := readAll(t, zipped.Bytes()[:zipped.Len()-4]); n != 3 || err != ErrCut {
			t.Errorf("%s without its last bytes: %d frames and %v", format, n, err)
		}
	}
}

func TestEveryKindOfPcap(t *testing.T) {
	for _, order := range []binary.AppendByteOrder{binary.BigEndian, binary.LittleEndian} {
		for minor, lengths := range map[uint16][2]int{1: {2000, len(sample)}, 3: {len(sample), 2000}, 4: {len(sample), 2000}} {
			file := order.AppendUint16(order.AppendUint16(order.AppendUint32(nil, 0xa1b23c4d), 2), minor)
			for _, word := range []int{0, 0, 65535, 0x24000001, 1700000000, 123456789, lengths[0], lengths[1]} {
				file = order.AppendUint32(file, uint32(word))
			}
			if n, err := readAll(t, append(file, sample...)); n != 1 || err != io.EOF {
				t.Errorf("%v, version 2.%d: %d frames and %v", order, minor, n, err)
			}
		}
	}
}

func TestLinkTypes(t *testing.T) {
	ip := sample[14:]
	for link, header := range map[layers.LinkType][]byte{
		layers.LinkTypeLinuxSLL: {14: 8, 15: 0}, layers.LinkTypeLinuxSLL2: {0: 8, 19: 0},
		layers.LinkTypeNull: {2, 0, 0, 0}, layers.LinkTypeLoop: {0, 0, 0, 2}, layers.LinkTypeRaw: {}, layers.LinkTypeIPv4: {},
	} {
		if frame, err := new(Reader).asEthernet(record{data: slices.Concat(header, ip), link: link}); err != nil || !bytes.Equal(frame[12:], sample[12:]) {
			t.Errorf("%v: %x, %v", link, frame, err)
		}
	}
	var unsupported *LinkTypeError
	if _, err := new(Reader).asEthernet(record{data: ip, link: layers.LinkTypeIEEE802_11}); !errors.As(err, &unsupported) {
		t.Errorf("802.11: %v", err)
	}
}

func FuzzReader(f *testing.F) {
	data, _ := files(f)
	f.Add(data["pcap"])
	f.Add(data["pcapng"])
	f.Fuzz(func(t *testing.T, file []byte) {
		r, err := NewReader(bytes.NewReader(file))
		for frames := 0; err == nil; frames++ {
			if _, _, err = r.Next(); frames > 1000*len(file) {
				t.Fatal("the reader does not end")
			}
		}
	})
}
