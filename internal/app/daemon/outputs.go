package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output"
)

// An outputSet holds the outputs that flows share. Only stats may be called
// concurrently with another method.
type outputSet struct {
	env     output.Env
	inUse   map[output.Spec]*openOutput
	closers sync.WaitGroup

	mu       sync.Mutex
	unclosed []*openOutput           // those in use, and those still closing
	ended    map[string]output.Stats // the sums of those that have closed
}

type openOutput struct {
	output.Output
	spec  output.Spec
	ended chan struct{}
	// tentative is set while the output's file is new and no configuration that
	// came into force has named it.
	tentative bool
}

// open adds the outputs that flows need. It waits for each no longer than
// patience, unless that is 0.
func (s *outputSet) open(flows []Flow, patience time.Duration) error {
	for _, f := range flows {
		for _, spec := range f.Outputs {
			if s.inUse[spec] != nil {
				continue
			}
			if err := s.add(spec, patience); err != nil {
				return fmt.Errorf("output %v: %w", spec, err)
			}
		}
	}
	return nil
}

func (s *outputSet) add(spec output.Spec, patience time.Duration) (err error) {
	o := &openOutput{spec: spec, ended: make(chan struct{})}
	if path := filePath(spec); path != "" && path != os.DevNull {
		if other := s.writerOf(path); other != nil && !s.endsWithin(other, patience) {
			return fmt.Errorf("%v is still writing that file; name another, or restart", other.spec)
		}
		_, err := os.Lstat(path)
		o.tentative = errors.Is(err, os.ErrNotExist)
	}
	if o.Output, err = s.openWithin(spec, patience); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.inUse[spec], s.unclosed = o, append(s.unclosed, o)
	return nil
}

func filePath(spec output.Spec) string {
	if spec.File == "" || spec.File == "-" {
		return spec.File
	}
	path, _ := filepath.Abs(spec.File)
	return path
}

func (s *outputSet) writerOf(path string) *openOutput {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.unclosed, func(o *openOutput) bool { return filePath(o.spec) == path }); i >= 0 {
		return s.unclosed[i]
	}
	return nil
}

func (s *outputSet) endsWithin(o *openOutput, patience time.Duration) bool {
	if s.inUse[o.spec] == o {
		return false
	}
	select {
	case <-o.ended:
		return true
	case <-time.After(patience):
		return false
	}
}

func (s *outputSet) openWithin(spec output.Spec, patience time.Duration) (output.Output, error) {
	if patience == 0 {
		return spec.Open(s.env)
	}
	var out output.Output
	result, tooLate := make(chan error), make(chan struct{})
	go func() {
		var err error
		out, err = spec.Open(s.env)
		select {
		case result <- err:
		case <-tooLate:
			if err == nil {
				_ = out.Close() // it has had no packet
			}
		}
	}()
	select {
	case err := <-result:
		return out, err
	case <-time.After(patience):
		close(tooLate)
		return nil, fmt.Errorf("it did not open in %v; a FIFO needs its reader first", patience)
	}
}

// retain closes the outputs that none of the flows has, and that no tile may
// still be using. It does not wait, as one that hangs must hold up nothing.
func (s *outputSet) retain(flows []Flow) {
	unwanted := maps.Clone(s.inUse)
	for _, f := range flows {
		for _, spec := range f.Outputs {
			s.inUse[spec].tentative = false
			delete(unwanted, spec)
		}
	}
	for spec, o := range unwanted {
		delete(s.inUse, spec)
		s.closers.Go(func() {
			if err := s.end(o); err != nil {
				s.env.Log.Error("an output that was removed did not close cleanly", zap.Error(err))
			}
		})
	}
}

func (s *outputSet) end(o *openOutput) error {
	defer close(o.ended)
	err := o.Close()
	stats := o.Stats()
	// A recording refuses a file that exists, so a failed attempt must leave none.
	if o.tentative && stats.Sent == 0 && o.spec.File != "-" {
		_ = os.Remove(o.spec.File) // one that rotates has no file of this name
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unclosed = slices.DeleteFunc(s.unclosed, func(other *openOutput) bool { return other == o })
	addStats(s.ended, o.spec.String(), stats)
	if err != nil {
		return fmt.Errorf("output %v: %w", o.spec, err)
	}
	return nil
}

// close waits for all the outputs, side by side.
func (s *outputSet) close() error {
	open := slices.Collect(maps.Values(s.inUse))
	clear(s.inUse)
	errs := make([]error, len(open))
	for i, o := range open {
		s.closers.Go(func() { errs[i] = s.end(o) })
	}
	s.closers.Wait()
	return errors.Join(errs...)
}

// stats returns counts by name, which go on from where they were if an output
// comes back.
func (s *outputSet) stats(withEnded bool) map[string]output.Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := map[string]output.Stats{}
	for _, o := range s.unclosed {
		addStats(all, o.spec.String(), o.Stats())
	}
	for name, stats := range s.ended {
		if _, open := all[name]; open || withEnded {
			addStats(all, name, stats)
		}
	}
	return all
}

// addStats skips an output that counts nothing.
func addStats(all map[string]output.Stats, name string, more output.Stats) {
	if more.Drops == nil {
		return
	}
	sum, ok := all[name]
	if !ok {
		sum.Drops, sum.Parts = map[string]uint64{}, map[string]output.Stats{}
	}
	sum.Sent, sum.Queued = sum.Sent+more.Sent, sum.Queued+more.Queued
	sum.Sequence = cmp.Or(more.Sequence, sum.Sequence) // verdicts do not add up
	for reason, n := range more.Drops {
		sum.Drops[reason] += n
	}
	for destination, part := range more.Parts {
		addStats(sum.Parts, destination, part)
	}
	all[name] = sum
}
