// Package top shows the rates of a running daemon, from its /metrics.
package top

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/term"
)

const stampLayout = "2006-01-02T15:04:05.000Z"

// Options say what to watch.
type Options struct {
	Address  string
	Interval time.Duration
	// Count is the number of reports; 0 for no end.
	Count int
}

// Run reports once an interval: as a screen if out is a terminal, and otherwise
// as lines. It keeps trying while the daemon is down, and fails only if the daemon
// does not answer for the last of Count reports.
func Run(ctx context.Context, out io.Writer, opts Options) error {
	ctx, quit := context.WithCancel(ctx)
	defer quit()
	var show display = lines{out}
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb" {
		defer watchKeys(quit)()
		fmt.Fprint(out, "\x1b[H\x1b[2J")
		defer fmt.Fprint(out, "\r\n")
		show = terminal{file, opts.Address}
	}
	before, down := scrape(ctx, opts.Address)
	for reports := 0; opts.Count == 0 || reports < opts.Count; reports++ {
		select {
		case <-ctx.Done():
		case <-time.After(opts.Interval):
		}
		var now *sample
		var err error
		switch now, down = scrape(ctx, opts.Address); {
		case ctx.Err() != nil:
			return nil
		case down != nil:
			err = show.unreachable(down)
		case before == nil: // a rate takes two samples
			before = now
			reports--
		default:
			err = show.rates(between(before, now))
			before = now
		}
		if err != nil {
			return err
		}
	}
	if down != nil {
		return fmt.Errorf("no daemon at %s: %w; start it with --metrics, or name its address", opts.Address, down)
	}
	return nil
}

type display interface {
	rates(period) error
	unreachable(error) error
}

type lines struct{ out io.Writer }

func (l lines) rates(p period) error {
	_, err := fmt.Fprintln(l.out, strings.Join(p.plain(), "\n"))
	return err
}

func (l lines) unreachable(why error) error {
	_, err := fmt.Fprintf(l.out, "%s unreachable=%q\n", time.Now().UTC().Format(stampLayout), why)
	return err
}

type terminal struct {
	out     *os.File
	address string
}

func (t terminal) size() (width, height int) {
	width, height, err := term.GetSize(int(t.out.Fd()))
	if err != nil || width == 0 || height == 0 {
		return 80, 24
	}
	return width, height
}

func (t terminal) rates(p period) error {
	width, height := t.size()
	return t.draw(p.screen(t.address, width, height))
}

func (t terminal) unreachable(why error) error {
	width, _ := t.size()
	return t.draw([]string{
		fit(fmt.Sprintf("millrace %s  %s  UNREACHABLE", t.address, time.Now().Format("15:04:05")), width),
		fit(why.Error(), width),
		fit("Trying again. A daemon answers only if it runs with --metrics.", width),
	})
}

// draw overwrites the screen, as clearing it first would flicker.
func (t terminal) draw(lines []string) error {
	_, err := fmt.Fprint(t.out, "\x1b[H\x1b[K", strings.Join(lines, "\r\n\x1b[K"), "\x1b[J")
	return err
}

// watchKeys calls quit for q or Ctrl-C.
func watchKeys(quit func()) (restore func()) {
	fd := int(os.Stdin.Fd())
	state, err := term.MakeRaw(fd)
	if err != nil {
		return func() {}
	}
	go func() {
		defer quit()
		for key := []byte{0}; key[0] != 'q' && key[0] != '\x03'; {
			if _, err := os.Stdin.Read(key); err != nil {
				return
			}
		}
	}()
	return func() { _ = term.Restore(fd, state) }
}
