// Package pcap records frames as pcapng.
package pcap

import (
	"context"
	"errors"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/file"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// Kind is the output pcap.
var Kind = kind.Kind{Name: "pcap", Form: "pcap:FILE", Queued: true, New: func() kind.Config { return new(config) }}

type config struct {
	path       string
	decap      bool
	overwrite  bool
	rotateSize int64         // 0 for no limit
	rotateTime time.Duration // 0 for no limit
	keep       int           // 0 for all
}

func (c *config) Options() []kind.Option {
	return []kind.Option{
		kind.Flag("decap", &c.decap),
		kind.Size("rotate-size", &c.rotateSize, 1e3, 1<<50),
		kind.Duration("rotate-time", &c.rotateTime, time.Second),
		kind.Number("keep", &c.keep, 1, 1e6),
		kind.Flag("overwrite", &c.overwrite),
	}
}

func (c *config) rotates() bool { return c.rotateSize != 0 || c.rotateTime != 0 }

func (c *config) Parse(path string) (_ kind.Description, err error) {
	c.path = path
	switch {
	case path == "" || strings.HasSuffix(path, "/"):
		err = errors.New("want pcap:FILE, or pcap:- for standard output")
	case path == file.Stdout && (c.rotates() || c.overwrite):
		err = errors.New("standard output can be neither rotated nor overwritten; name a file")
	case c.keep != 0 && !c.rotates():
		err = errors.New("keep= needs rotate-size= or rotate-time=")
	case c.overwrite && c.rotates():
		err = errors.New("rotated files always get new names; leave out overwrite")
	}
	return kind.Description{Target: path, File: path}, err
}

func (c *config) Prepare(ctx context.Context, env kind.Env) (kind.Output, error) {
	if c.rotates() {
		r := &rotatingRecorder{encoder: encoder{c.decap}, config: c, series: seriesOf(c.path), log: env.Log}
		if err := r.series.check(); err != nil {
			return nil, err
		}
		return queue.New(r, env, queue.DiskFull), nil
	}
	o := file.Options{Path: c.path, Format: "pcap", Stdout: env.Stdout}
	if c.overwrite {
		o.IfExists = file.Replace
	}
	claim, err := env.Files.Claim(ctx, o)
	if err != nil {
		return nil, err
	}
	return queue.New(&recorder{encoder{c.decap}, claim, env.Log}, env, queue.DiskFull), nil
}

// An encoder builds blocks, on a tile. Their checksums wait for finishBlocks.
type encoder struct{ decap bool }

type blockNote struct{ madeUp bool }

func (e encoder) Encode(c *queue.Chunk[blockNote], b *tile.Batch, i int, _ *string) queue.Reason {
	d := &queue.Descs(b)[i]
	at := b.Time(&b.Packets()[i]).UnixNano()
	if e.decap && d.Encap != packet.Plain {
		c.Data = appendCarried(c.Data, at, d)
	} else {
		c.Data = appendBlock(c.Data, at, d.Head(), d.Tail())
	}
	c.EndRecord(blockNote{madeUp: d.Flags&packet.ViaKernel != 0 && d.Encap == packet.Plain})
	return queue.Sent
}

func finishBlocks(c *queue.Chunk[blockNote]) {
	for i, note := range c.Notes {
		if frame := frameOf(c.Bytes(i, i+1)); note.madeUp {
			header.CompleteReceived(frame)
		} else {
			header.FinishChecksum(frame)
		}
	}
}

// A recorder writes one file or stream.
type recorder struct {
	encoder
	claim *file.Claim
	log   *zap.Logger
}

// Commit makes the file appear at once. A stream could block, so it is left to Start.
func (r *recorder) Commit() {
	if r.claim.TryAcquire() && r.claim.Regular() {
		_ = recording{r.claim.File}.begin() // Start tries again, and reports
	}
}

// Start only logs a failure. Each write tries again, so the daemon can start on a full disk.
func (r *recorder) Start() {
	r.claim.Acquire()
	if err := (recording{r.claim.File}).begin(); err != nil {
		r.log.Error("the recording cannot begin", zap.Error(err))
	}
}

func (r *recorder) Write(c *queue.Chunk[blockNote], counts *queue.Counts) error {
	finishBlocks(c)
	written, err := recording{r.claim.File}.append(c, 0, c.Len())
	counts.Add(queue.Sent, written)
	counts.Add(queue.FileFailure(err), c.Len()-written)
	return err
}

func (r *recorder) Close() error { return r.claim.Close() }
