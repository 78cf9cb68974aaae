// Package jsonl writes a JSON object for each packet, one to a line.
package jsonl

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"net/netip"
	"strconv"
	"time"

	"github.com/millrace-io/millrace/internal/app/output/file"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/app/output/record"
	"github.com/millrace-io/millrace/tile"
)

// writer writes one object a line. It appends by hand, as reflection would
// be most of the daemon's work; only the flow's name needs escaping.
type writer struct {
	*record.Recorder
	lines record.Buffer

	flow       *string
	quotedFlow []byte
}

// A note is all of a line but the payload.
type note struct {
	unixNano             int64
	flow                 *string
	src, dst             netip.AddrPort
	tile                 uint16
	encap                tile.Encap
	isUDP                bool
	hasKey               bool
	key                  uint32
	tunnelSrc, tunnelDst netip.Addr // zero without a tunnel
}

// Kind is the output json.
var Kind = kind.Kind{Name: "json", Form: "json[:FILE]", Queued: true, CommaInTarget: true, New: func() kind.Config { return new(config) }}

type config struct{ record.Settings }

func (c *config) Options() []kind.Option { return c.Rotation() }

func (c *config) Parse(path string) (kind.Description, error) {
	c.Path = cmp.Or(path, file.Stdout)
	if c.Path == file.Stdout {
		return kind.Description{File: file.Stdout}, c.Check()
	}
	return kind.Description{Target: path, File: path}, c.Check()
}

// Prepare appends to a file that exists, so that a restart loses nothing.
func (c *config) Prepare(ctx context.Context, env kind.Env) (kind.Output, error) {
	r, err := record.New(ctx, env, c.Settings, record.Format{Name: "json", Lines: true})
	if err != nil {
		return nil, err
	}
	return queue.New(&writer{Recorder: r}, env, queue.DiskFull), nil
}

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
	w.lines.Reset()
	for i := range c.Notes {
		w.lines.Data = w.appendLine(w.lines.Data, &c.Notes[i], c.Bytes(i, i+1))
		w.lines.EndRecord()
	}
	return w.Append(counts, &w.lines)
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
