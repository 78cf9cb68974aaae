package output

import (
	"context"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/file"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

func openPcap(ctx context.Context, s Spec, env Env) (Output, error) {
	if s.rotates() {
		r := &rotatingRecorder{encoder: encoder{s.decap}, series: seriesOf(s.File), maxSize: s.rotateSize, interval: s.rotateTime, keep: s.keep, log: env.Log}
		if err := r.series.check(); err != nil {
			return nil, err
		}
		return newQueue(writer[blockNote]{r.Encode, r.Write, r.Close, r.Commit, r.Start}, s.queueSize, env, diskFull), nil
	}
	o := file.Options{Path: s.File, Format: "pcap", Stdout: env.Stdout}
	if s.overwrite {
		o.IfExists = file.Replace
	}
	claim, err := env.Group.files.Claim(ctx, o)
	if err != nil {
		return nil, err
	}
	r := &recorder{encoder{s.decap}, claim, env.Log}
	return newQueue(writer[blockNote]{r.Encode, r.Write, r.Close, r.Commit, r.Start}, s.queueSize, env, diskFull), nil
}

// An encoder builds blocks, on a tile. Their checksums wait for finishBlocks.
type encoder struct{ decap bool }

type blockNote struct{ madeUp bool }

func (e encoder) Encode(c *chunk[blockNote], b *tile.Batch, i int, _ *string) reason {
	d := &descsOf(b)[i]
	at := b.Time(&b.Packets()[i]).UnixNano()
	if e.decap && d.Encap != packet.Plain {
		c.data = appendCarried(c.data, at, d.Bytes())
	} else {
		c.data = appendBlock(c.data, at, d.Head(), d.Tail())
	}
	c.commit(blockNote{madeUp: d.Flags&packet.ViaKernel != 0 && d.Encap == packet.Plain})
	return sent
}

func finishBlocks(c *chunk[blockNote]) {
	for i, note := range c.notes {
		if frame := frameOf(c.bytes(i, i+1)); note.madeUp {
			completeHeaders(frame)
		} else {
			finishChecksum(frame)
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

func (r *recorder) Write(c *chunk[blockNote], counts *tally) error {
	finishBlocks(c)
	written, err := recording{r.claim.File}.append(c, 0, c.len())
	counts.add(sent, written)
	counts.add(failure(err), c.len()-written)
	return err
}

func (r *recorder) Close() error { return r.claim.Close() }
