package file

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"sync"
)

// A Registry knows the files of one daemon's outputs. An output that claims a
// file which another has is its successor: it goes on writing where that one
// ends. The zero value is ready to use.
type Registry struct {
	mu    sync.Mutex
	files []*sharedFile
}

type sharedFile struct {
	*File
	place  Place
	claims int           // guarded by the registry
	writer chan struct{} // full while one claim has the right to write
}

// A Claim is one output's use of a file. Acquire must come before any write.
type Claim struct {
	*File
	registry *Registry
	shared   *sharedFile
	acquired bool
}

// Claim prepares to write a file. It creates, empties and deletes nothing.
func (r *Registry) Claim(ctx context.Context, o Options) (*Claim, error) {
	place := PlaceOf(o.Path)
	shared, err := r.join(place, o)
	if err != nil {
		return nil, err
	}
	if shared == nil {
		f, err := prepare(ctx, o)
		if err != nil {
			return nil, err
		}
		shared = &sharedFile{File: f, place: place, claims: 1, writer: make(chan struct{}, 1)}
		r.mu.Lock()
		r.files = append(r.files, shared)
		r.mu.Unlock()
	}
	return &Claim{File: shared.File, registry: r, shared: shared}, nil
}

// join returns nil if no output has the file.
func (r *Registry) join(place Place, o Options) (*sharedFile, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.IndexFunc(r.files, func(f *sharedFile) bool { return f.isAt(place) })
	if i < 0 || o.Path == os.DevNull {
		return nil, nil
	}
	if r.files[i].options.Format != o.Format {
		return nil, busyError(o.Path)
	}
	r.files[i].claims++
	return r.files[i], nil
}

// isAt goes by the open file where there is one, as it may have been renamed.
func (f *sharedFile) isAt(place Place) bool {
	handle := f.handle.Load()
	if handle == nil {
		return f.place.Same(place)
	}
	info, err := handle.Stat()
	return err == nil && os.SameFile(info, place.info)
}

// TryAcquire takes the right to write, unless a predecessor still has it.
func (c *Claim) TryAcquire() bool {
	select {
	case c.shared.writer <- struct{}{}:
		c.acquired = true
	default:
	}
	return c.acquired
}

// Acquire waits for the right to write.
func (c *Claim) Acquire() {
	if !c.acquired {
		c.shared.writer <- struct{}{}
		c.acquired = true
	}
}

// Close passes the file to a successor, or closes it.
func (c *Claim) Close() error {
	if c.acquired {
		<-c.shared.writer
	}
	r := c.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	c.shared.claims--
	if c.shared.claims > 0 {
		return nil
	}
	r.files = slices.DeleteFunc(r.files, func(f *sharedFile) bool { return f == c.shared })
	return c.File.Close()
}

// A Place is where a file is, or will be.
type Place struct {
	path string
	info os.FileInfo
}

// PlaceOf sees through links and other spellings of a path.
func PlaceOf(path string) Place {
	if path == Stdout || path == "/dev/stdout" {
		info, _ := os.Stdout.Stat()
		return Place{Stdout, info}
	}
	info, _ := os.Stat(path)
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	if dir, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
		path = filepath.Join(dir, filepath.Base(path))
	}
	return Place{path, info}
}

// Same reports whether two places are one file.
func (p Place) Same(other Place) bool { return p.path == other.path || os.SameFile(p.info, other.info) }

// IsStdout reports whether the place was named as standard output.
func (p Place) IsStdout() bool { return p.path == Stdout }
