package output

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

	"golang.org/x/sys/unix"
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

func (s series) create(now time.Time) (*recording, error) {
	files, err := s.list()
	if err != nil {
		return nil, err
	}
	number := uint64(1)
	if len(files) > 0 {
		number += files[len(files)-1].number
	}
	for ; ; number++ {
		path := filepath.Join(s.dir, s.name(number, now))
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|os.O_EXCL, fileMode)
		if errors.Is(err, fs.ErrExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		if err := lock(file, unix.LOCK_EX); err != nil {
			return nil, errors.Join(err, file.Close())
		}
		return &recording{out: file, file: file, regular: true}, nil
	}
}

// prune deletes all but the newest files. It spares one that is being written,
// as the last recorder's is during a reload.
func (s series) prune(keep int) error {
	files, err := s.list()
	for _, old := range files[:max(0, len(files)-keep)] {
		if isInUse(old.path) {
			continue
		}
		if e := os.Remove(old.path); !errors.Is(e, fs.ErrNotExist) {
			err = cmp.Or(err, e)
		}
	}
	return err
}

func isInUse(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return lock(file, unix.LOCK_SH) != nil
}
