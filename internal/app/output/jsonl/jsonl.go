// Package jsonl writes a JSON object for each packet, one to a line.
package jsonl

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"net/netip"
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/file"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/tile"
)

// writer writes one object a line. It appends by hand, as reflection would
// be most of the daemon's work; only the flow's name needs escaping.
type writer struct {
	claim *file.Claim
	log   *zap.Logger
	lines []byte

	flow       *string
	quotedFlow []byte
}

// A note is all of a line but the payload.
type note struct {
	unixNano int64
	flow     *string
	src, dst netip.AddrPort
	tile     uint16
	encap    tile.Encap
	isUDP    bool
	hasKey bool
	key uint32
	tunnelSrc, tunnelDst netip.Addr // zero without a tunnel
}

// Kind is the output json.
var Kind = kind.Kind{Name: "json", Form: "json[:FILE]", Queued: true, CommaInTarget: true, New: func() kind.Config { return new(config) }}

type config struct{ path string }

func (*config) Options() []kind.Option { return nil }

func (c *config) Parse(path string) (kind.Description, error) {
	c.path = cmp.Or(path, file.Stdout)
	if c.path == file.Stdout {
		return kind.Description{File: file.Stdout}, nil
	}
	return kind.Description{Target: path, File: path}, nil
}

// Prepare appends to a file that exists, so that a restart loses nothing.
func (c *config) Prepare(ctx context.Context, env kind.Env) (kind.Output, error) {
	claim, err := env.Files.Claim(ctx, file.Options{Path: c.path, Format: "json", IfExists: file.Append, WaitForReader: true, Stdout: env.Stdout})
	if err != nil {
		return nil, err
	}
	return queue.New(&writer{claim: claim, log: env.Log}, env, queue.DiskFull), nil
}

// Commit only logs a failure, as each write tries again.
func (w *writer) Commit() {
	if !w.claim.TryAcquire() {
		return
	}
	if err := w.claim.Create(); err != nil {
		w.log.Error("the file cannot be created", zap.Error(err))
	}
}

func (w *writer) Start() { w.claim.Acquire() }

func (w *writer) Encode(c *queue.Chunk[note], b *tile.Batch, i int, flow *string) queue.Reason {
	p := &b.Packets()[i]
	c.Data = append(c.Data, p.Payload()...)
	tunnel, _ := p.Tunnel()
	c.EndRecord(note{
		unixNano: b.Time(p).UnixNano(), flow: flow, src: p.Src(), dst: p.Dst(), tile: uint16(b.Tile()), encap: p.Encap(), isUDP: p.IsUDP(),
		hasKey: tunnel.HasKey, key: tunnel.Key, tunnelSrc: tunnel.Src, tunnelDst: tunnel.Dst,
	})
	return queue.Sent
}

func (w *writer) Write(c *queue.Chunk[note], counts *queue.Counts) error {
	w.lines = append(w.lines[:0], w.claim.Unfinished...)
	start := len(w.lines)
	for i := range c.Notes {
		w.lines = w.appendLine(w.lines, &c.Notes[i], c.Bytes(i, i+1))
	}
	n, err := w.claim.Write(w.lines)
	if n > 0 && w.lines[n-1] == '\n' {
		w.claim.Unfinished = nil
	} else if n > 0 {
		w.claim.Unfinished = []byte{'\n'} // the next write begins a new line
	}
	written := c.Len()
	if err != nil {
		written = bytes.Count(w.lines[start:max(start, n)], []byte{'\n'})
	}
	counts.Add(queue.Sent, written)
	counts.Add(queue.FileFailure(err), c.Len()-written)
	return err
}

func (w *writer) appendLine(b []byte, r *note, payload []byte) []byte {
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
	if r.tunnelSrc.IsValid() {
b = appendTunnel(b, r)
}
	b = base64.StdEncoding.AppendEncode(append(b, `,"payload":"`...), payload)
	return append(b, "\"}\n"...)
}

func appendTunnel(b []byte, r *note) []byte {
	b = r.tunnelSrc.AppendTo(append(b, `,"tunnel":{"src":"`...))
	b = r.tunnelDst.AppendTo(append(b, `","dst":"`...))
	b = append(b, '"')
	if r.hasKey {
		b = strconv.AppendUint(append(b, `,"key":`...), uint64(r.key), 10)
	}
	return append(b, '}')
}

func (w *writer) Close() error { return w.claim.Close() }
