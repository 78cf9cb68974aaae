package output

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"net/netip"
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/file"
	"github.com/millrace-io/millrace/tile"
)

// jsonWriter writes one object a line. It appends by hand, as reflection would
// be most of the daemon's work; only the flow's name needs escaping.
type jsonWriter struct {
	claim *file.Claim
	log   *zap.Logger
	lines []byte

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
func openJSON(ctx context.Context, s Spec, env Env) (Output, error) {
	claim, err := env.Group.files.Claim(ctx, file.Options{Path: s.File, Format: "json", IfExists: file.Append, WaitForReader: true, Stdout: env.Stdout})
	if err != nil {
		return nil, err
	}
	w := &jsonWriter{claim: claim, log: env.Log}
	return newQueue(writer[jsonNote]{w.encode, w.write, w.close, w.Commit, w.Start}, s.queueSize, env, diskFull), nil
}

// Commit only logs a failure, as each write tries again.
func (w *jsonWriter) Commit() {
	if !w.claim.TryAcquire() {
		return
	}
	if err := w.claim.Create(); err != nil {
		w.log.Error("the file cannot be created", zap.Error(err))
	}
}

func (w *jsonWriter) Start() { w.claim.Acquire() }

func (w *jsonWriter) encode(c *chunk[jsonNote], b *tile.Batch, i int, flow *string) reason {
	p := &b.Packets()[i]
	c.data = append(c.data, p.Payload()...)
	c.commit(jsonNote{b.Time(p).UnixNano(), flow, p.Src(), p.Dst(), uint16(b.Tile()), p.Encap(), p.IsUDP()})
	return sent
}

func (w *jsonWriter) write(c *chunk[jsonNote], t *tally) error {
	w.lines = append(w.lines[:0], w.claim.Unfinished...)
	start := len(w.lines)
	for i := range c.notes {
		w.lines = w.appendLine(w.lines, &c.notes[i], c.bytes(i, i+1))
	}
	n, err := w.claim.Write(w.lines)
	if n > 0 && w.lines[n-1] == '\n' {
		w.claim.Unfinished = nil
	} else if n > 0 {
		w.claim.Unfinished = []byte{'\n'} // the next write begins a new line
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

func (w *jsonWriter) close() error { return w.claim.Close() }
