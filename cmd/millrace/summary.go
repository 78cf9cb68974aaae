package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/daemon"
)

// A summaryFile is the value of --summary.
type summaryFile string

func (f *summaryFile) register(flags *pflag.FlagSet) {
	flags.StringVar((*string)(f), "summary", "", "write the final counts as JSON to this `file`; - is standard output")
}

// check finds out now, rather than after the run, whether the file can be written.
func (f summaryFile) check() error {
	if f == "" || f == "-" {
		return nil
	}
	err := unix.Access(string(f), unix.W_OK)
	if errors.Is(err, os.ErrNotExist) {
		err = unix.Access(filepath.Dir(string(f)), unix.W_OK)
	} else if info, _ := os.Stat(string(f)); info != nil && info.IsDir() {
		err = unix.EISDIR
	}
	if err != nil {
		return usagef("--summary %s: %w; name a file in a writable folder", f, err)
	}
	return nil
}

func writeSummary[S any](f summaryFile, stdout io.Writer, summary S) error {
	if f == "" {
		return nil
	}
	text, err := json.Marshal(summary)
	text = append(text, '\n')
	if err == nil && f == "-" {
		_, err = stdout.Write(text)
	} else if err == nil {
		err = os.WriteFile(string(f), text, 0o644)
	}
	if err != nil {
		return fmt.Errorf("writing the summary: %w", err)
	}
	return nil
}

// stop drains a daemon and logs its final counts.
func (a *app) stop(d *daemon.Daemon) (daemon.Summary, error) {
	err := d.Stop()
	s := d.Summary()
	a.log.Info("stopped", zap.Uint64("received", s.Received), zap.Uint64("delivered", s.Delivered), zap.Uint64("sent", s.Sent),
		zap.Reflect("drops", nonZero(s.Drops)))
	for _, p := range s.Ports {
		if p.Discards > 0 {
			a.log.Warn("the port itself discarded frames, which may have been for these flows", zap.String("interface", p.Interface), zap.Uint64("discards", p.Discards))
		}
		if len(s.Ports) > 1 && p.Backend != engine.Socket {
			a.log.Info("port totals", zap.String("interface", p.Interface), zap.Uint64("received", p.Received), zap.Uint64("sent", p.Sent),
				zap.Reflect("drops", nonZero(p.Drops)))
		}
	}
	for name, out := range s.Outputs {
		if drops := nonZero(out.Drops); len(drops) > 0 {
			a.log.Warn("an output lost packets", zap.String("output", name), zap.Reflect("drops", drops))
		}
	}
	if n := s.Drops["bad_ip_checksum"] + s.Drops["bad_udp_checksum"] + s.Drops["bad_gre_checksum"]; n > 0 {
		a.log.Warn(fmt.Sprintf("%d packets were rejected for wrong checksums; a capture made on the sending host "+
			"often has such, and --checksums ignore delivers them", n))
	}
	return s, err
}

func nonZero(counts map[string]uint64) map[string]uint64 {
	counts = maps.Clone(counts)
	maps.DeleteFunc(counts, func(_ string, n uint64) bool { return n == 0 })
	return counts
}

func total(counts map[string]uint64) (sum uint64) {
	for _, n := range counts {
		sum += n
	}
	return sum
}
