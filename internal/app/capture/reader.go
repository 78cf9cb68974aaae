// Package capture reads pcap and pcapng files, gzipped or not, as Ethernet frames.
package capture

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/gopacket/gopacket/layers"
)

// ErrCut means that a file ends in the middle of a record.
var ErrCut = errors.New("the capture is cut short")

// A LinkTypeError stands for one frame of a kind that cannot be read. Reading
// can go on after it.
type LinkTypeError struct{ Type int }

func (e *LinkTypeError) Error() string {
	return fmt.Sprintf("link type %d is not supported; capture as Ethernet, Linux cooked (SLL or SLL2), raw IP, loopback, PPP or NFLOG", e.Type)
}

// maxRecord is far above any snap length, and bounds what a damaged file can cost.
const maxRecord = 16 << 20

func tooLarge(size int64) error {
	return damaged("a record claims %d bytes, and the limit is %d MiB", size, maxRecord>>20)
}

func damaged(format string, args ...any) error {
	return fmt.Errorf("the capture is damaged: "+format, args...)
}

// A record is a packet as the file has it.
type record struct {
	data  []byte
	at    time.Time
	link  layers.LinkType
	order binary.ByteOrder // of the host that wrote it
}

// A Reader reads frames from a capture.
type Reader struct {
	read  func() (record, error)
	frame []byte
}

// NewReader reads a capture's header.
func NewReader(file io.Reader) (*Reader, error) {
	in := bufio.NewReaderSize(file, 1<<16)
	if magic, _ := in.Peek(2); bytes.Equal(magic, []byte{0x1f, 0x8b}) {
		unzipped, err := gzip.NewReader(in)
		if err != nil {
			return nil, fmt.Errorf("reading the gzip header: %w", cutOr(err))
		}
		in = bufio.NewReaderSize(cutReporter{unzipped}, 1<<16)
	}
	magic, err := in.Peek(4)
	switch string(magic) {
	case "\x0a\x0d\x0d\x0a":
		return newPcapng(in)
	case "\xa1\xb2\xc3\xd4":
		return newPcap(in, binary.BigEndian, time.Microsecond)
	case "\xd4\xc3\xb2\xa1":
		return newPcap(in, binary.LittleEndian, time.Microsecond)
	case "\xa1\xb2\x3c\x4d":
		return newPcap(in, binary.BigEndian, time.Nanosecond)
	case "\x4d\x3c\xb2\xa1":
		return newPcap(in, binary.LittleEndian, time.Nanosecond)
	}
	if err != nil && err != io.EOF {
		return nil, cutOr(err)
	} else if len(magic) == 0 {
		return nil, errors.New("the file is empty")
	}
	return nil, errors.New("not a pcap or pcapng file, plain or gzipped; editcap converts other formats")
}

// cutReporter keeps a cut gzip stream from passing for the capture's end.
type cutReporter struct{ io.Reader }

func (r cutReporter) Read(b []byte) (int, error) {
	n, err := r.Reader.Read(b)
	if err == io.ErrUnexpectedEOF {
		err = ErrCut
	}
	return n, err
}

func cutOr(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		return ErrCut
	}
	return err
}

// Next returns the next frame, valid until the next call. The error is io.EOF
// after the last one.
func (r *Reader) Next() (frame []byte, at time.Time, err error) {
	rec, err := r.read()
	if err == io.EOF {
		return nil, at, err
	} else if err != nil {
		return nil, at, cutOr(err)
	}
	frame, err = r.asEthernet(rec)
	return frame, rec.at, err
}
