package capture

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/gopacket/gopacket/layers"
)

// A pcapFile reads the classic format. Package pcapgo refuses its older versions,
// and takes some cuts for a clean end.
type pcapFile struct {
	in     io.Reader
	order  binary.ByteOrder
	link   layers.LinkType
	unit   time.Duration
	old    bool // before 2.4, a record's two lengths may be the other way round
	header [16]byte
	data   []byte
}

func newPcap(in io.Reader, order binary.ByteOrder, unit time.Duration) (*Reader, error) {
	var h [24]byte
	if _, err := io.ReadFull(in, h[:]); err != nil {
		return nil, fmt.Errorf("reading the pcap header: %w", cutOr(err))
	}
	major, minor := order.Uint16(h[4:]), order.Uint16(h[6:])
	if major != 2 {
		return nil, fmt.Errorf("pcap version %d.%d is not supported; editcap converts it", major, minor)
	}
	f := &pcapFile{in: in, order: order, unit: unit, old: minor < 4}
	f.link = layers.LinkType(order.Uint32(h[20:])) // the upper half speaks of the FCS
	return &Reader{read: f.read}, nil
}

func (f *pcapFile) read() (record, error) {
	h := f.header[:]
	if _, err := io.ReadFull(f.in, h); err != nil {
		return record{}, err
	}
	size := f.order.Uint32(h[8:])
	if f.old {
		size = min(size, f.order.Uint32(h[12:]))
	}
	if size > maxRecord {
		return record{}, tooLarge(int64(size))
	}
	f.data = slices.Grow(f.data[:0], int(size))[:size]
	if _, err := io.ReadFull(f.in, f.data); err != nil {
		return record{}, cutOr(err)
	}
	at := time.Unix(int64(f.order.Uint32(h)), int64(f.order.Uint32(h[4:]))*int64(f.unit))
	return record{data: f.data, at: at, link: f.link, order: f.order}, nil
}
