package record

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/millrace-io/millrace/internal/app/output/file"
)

const stampLayout = "20060102T150405Z"

// A series is the rotated files of one recorder: for feed.pcapng, the first is
// like feed_000001_20260131T120000Z.pcapng. The number gives their order, which
// a clock that is set back would not. The folder is its only state.
type series struct{ dir, stem, extension string }

type seriesFile struct {
	number uint64
	path   string
}

func seriesOf(path string) series {
	extension := filepath.Ext(path)
	return series{filepath.Dir(path), strings.TrimSuffix(filepath.Base(path), extension), extension}
}

func (s series) name(number uint64, at time.Time) string {
	return fmt.Sprintf("%s_%06d_%s%s", s.stem, number, at.UTC().Format(stampLayout), s.extension)
}

// list returns the files whose names the series could have made, oldest first.
func (s series) list() (files []seriesFile, err error) {
	entries, err := os.ReadDir(s.dir)
	for _, e := range entries {
		middle := strings.TrimSuffix(strings.TrimPrefix(e.Name(), s.stem+"_"), s.extension)
		digits, stamp, _ := strings.Cut(middle, "_")
		number, _ := strconv.ParseUint(digits, 10, 63)
		if at, err := time.Parse(stampLayout, stamp); err == nil && e.Name() == s.name(number, at) && e.Type().IsRegular() {
			files = append(files, seriesFile{number, filepath.Join(s.dir, e.Name())})
		}
	}
	slices.SortStableFunc(files, func(a, b seriesFile) int { return cmp.Compare(a.number, b.number) })
	return files, err
}

// check reports why the series could not be written.
func (s series) check() error {
	path := filepath.Join(s.dir, s.name(1, time.Now()))
	if _, err := os.Lstat(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := file.CheckFolder(path); err != nil {
		return err
	}
	_, err := s.list()
	return err
}

func (s series) create(now time.Time) (*file.File, error) {
	files, err := s.list()
	if err != nil {
		return nil, err
	}
	number := uint64(1)
	if len(files) > 0 {
		number += files[len(files)-1].number
	}
	for ; ; number++ {
		f, err := file.New(filepath.Join(s.dir, s.name(number, now)))
		if !errors.Is(err, fs.ErrExist) {
			return f, err
		}
	}
}

// prune deletes the oldest files beyond keep. Files without packets go first,
// and never push out one that has some.
func (s series) prune(keep int, emptySize int64) error {
	files, err := s.list()
	if len(files) <= keep {
		return err
	}
	var empty, recorded []string
	for _, f := range files {
		if info, err := os.Stat(f.path); err == nil && info.Size() > emptySize {
			recorded = append(recorded, f.path)
		} else if err == nil {
			empty = append(empty, f.path)
		}
	}
	return cmp.Or(err, removeOldest(recorded, keep), removeOldest(empty, max(0, keep-len(recorded))))
}

// removeOldest spares a file that is being written, as the last recorder's is
// during a reload.
func removeOldest(paths []string, keep int) (firstErr error) {
	for _, path := range paths[:max(0, len(paths)-keep)] {
		if file.InUse(path) {
			continue
		}
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			firstErr = cmp.Or(firstErr, err)
		}
	}
	return firstErr
}
