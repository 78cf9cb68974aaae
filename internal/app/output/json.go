package output

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/netip"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/tile"
)

// jsonWriter writes one object a line. It appends by hand, as reflection would
// be most of the daemon's work; only the flow's name needs escaping.
type jsonWriter struct {
	out     io.Writer
	file    *os.File // nil for standard output
	lines   []byte
	midLine bool // a write failed part of the way through a line

	flow       *string
	quotedFlow []byte
}

// A jsonNote is all of a line but the payload.
type jsonNote struct {
	unixNano int64
	flow     *string
	src, dst netip.AddrPort
	tile     uint16
	encap    tile.Encap
	isUDP    bool
}

// openJSON appends, so that a restart loses nothing.
func openJSON(s Spec, env Env) (Output, error) {
	w := &jsonWriter{out: env.Stdout}
	if s.File != "-" {
		file, err := os.OpenFile(s.File, os.O_WRONLY|os.O_CREATE|os.O_APPEND, fileMode)
		if err != nil {
			return nil, err
		}
		if err := lock(file, unix.LOCK_SH); err != nil {
			return nil, errors.Join(err, file.Close())
		}
		w.out, w.file = file, file
	}
	return newQueue(writer[jsonNote]{w.encode, w.write, w.close}, s.queueSize, env, diskFull), nil
}

func (w *jsonWriter) encode(c *chunk[jsonNote], b *tile.Batch, i int, flow *string) reason {
	p := &b.Packets()[i]
	c.data = append(c.data, p.Payload()...)
	c.commit(jsonNote{b.Time(p).UnixNano(), flow, p.Src(), p.Dst(), uint16(b.Tile()), p.Encap(), p.IsUDP()})
	return sent
}

func (w *jsonWriter) write(c *chunk[jsonNote], t *tally) error {
	w.lines = w.lines[:0]
	if w.midLine {
		w.lines = append(w.lines, '\n')
	}
	start := len(w.lines)
	for i := range c.notes {
		w.lines = w.appendLine(w.lines, &c.notes[i], c.bytes(i, i+1))
	}
	n, err := w.out.Write(w.lines)
	if n > 0 {
		w.midLine = w.lines[n-1] != '\n'
	}
	written := c.len()
	if err != nil {
		written = bytes.Count(w.lines[start:max(start, n)], []byte{'\n'})
	}
	t.add(sent, written)
	t.add(failure(err), c.len()-written)
	return err
}

func (w *jsonWriter) appendLine(b []byte, r *jsonNote, payload []byte) []byte {
	if r.flow != w.flow {
		w.flow = r.flow
		w.quotedFlow, _ = json.Marshal(*r.flow) // a string cannot fail
	}
	b = time.Unix(0, r.unixNano).UTC().AppendFormat(append(b, `{"time":"`...), "2006-01-02T15:04:05.000000000Z")
	b = append(append(b, `","flow":`...), w.quotedFlow...)
	b = strconv.AppendUint(append(b, `,"tile":`...), uint64(r.tile), 10)
	b = append(append(b, `,"encap":"`...), r.encap.String()...)
	b = r.src.AppendTo(append(b, `","src":"`...))
	b = r.dst.AppendTo(append(b, `","dst":"`...))
	b = strconv.AppendInt(append(b, `","len":`...), int64(len(payload)), 10)
	if !r.isUDP {
		b = append(b, `,"udp":false`...)
	}
	b = base64.StdEncoding.AppendEncode(append(b, `,"payload":"`...), payload)
	return append(b, "\"}\n"...)
}

func (w *jsonWriter) close() error {
	if w.file == nil {
		return nil
	}
	return w.file.Close()
}
