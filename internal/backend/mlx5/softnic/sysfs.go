package softnic

import (
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"time"
)

// The device, as sysfs, netlink and the commands all name it.
const (
	deviceName           = "mlx5_0"
	nodeName             = "uverbs0"
	nodeMajor, nodeMinor = 231, 192
	portNumber           = 1
	vendorID, partID     = 0x15b3, 0x101d
	virtualPartID        = 0x101e
	providerABI          = 1
	driverID             = 1
)

// Sysfs implements [sys.Kernel].
func (c *Card) Sysfs() fs.FS { return sysfs{c} }

func (c *Card) sysfsFiles() map[string]string {
	c.mu.Lock()
	defer c.mu.Unlock()
	device, port := "class/net/"+c.name+"/device/", "class/infiniband/"+deviceName+"/ports/1/"
	files := map[string]string{
		"class/net/" + c.name + "/dev_port":  "0",
		device + "vendor":                    fmt.Sprintf("%#x", vendorID),
		device + "device":                    fmt.Sprintf("%#x", c.cfg.Part),
		device + "numa_node":                 "-1",
		"class/infiniband_verbs/abi_version": "6",
	}
	if c.cfg.NUMANode != 0 {
		files[device+"numa_node"] = fmt.Sprint(c.cfg.NUMANode)
		files["devices/system/node/online"] = fmt.Sprint("0-", c.cfg.NUMANode)
	}
	if c.removed {
		return files
	}
	node := "class/infiniband_verbs/" + nodeName + "/"
	files[device+"infiniband/"+deviceName+"/node_type"] = "1: CA"
	files[port+"link_layer"] = "Ethernet"
	files[port+"hw_counters/out_of_buffer"] = fmt.Sprint(c.outOfBuffer)
	files[node+"ibdev"] = deviceName
	files[node+"abi_version"] = fmt.Sprint(providerABI)
	files[node+"dev"] = fmt.Sprintf("%d:%d", nodeMajor, nodeMinor)
	if !c.cfg.NoRoCE {
		files[port+"gid_attrs/ndevs/0"] = c.name
	}
	return files
}

// sysfs shows the card as it is at each Open.
type sysfs struct{ card *Card }

func (s sysfs) Open(name string) (fs.File, error) {
	files := s.card.sysfsFiles()
	if text, ok := files[name]; ok {
		return &file{name: path.Base(name), Reader: *strings.NewReader(text + "\n")}, nil
	}
	dir, isDir := &file{name: path.Base(name), dir: true}, children(files, name)
	if len(isDir) == 0 {
		return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
	}
	for _, child := range slices.Sorted(maps.Keys(isDir)) {
		dir.unread = append(dir.unread, fs.FileInfoToDirEntry(&file{name: child, dir: isDir[child]}))
	}
	return dir, nil
}

func children(files map[string]string, dir string) (isDir map[string]bool) {
	isDir = map[string]bool{}
	for name := range files {
		if rest, ok := strings.CutPrefix(name, dir+"/"); ok || dir == "." {
			child, _, more := strings.Cut(rest, "/")
			isDir[child] = more
		}
	}
	return isDir
}

// A file is its own [fs.FileInfo].
type file struct {
	strings.Reader
	name   string
	dir    bool
	unread []fs.DirEntry
}

func (f *file) ReadDir(n int) (entries []fs.DirEntry, err error) {
	if n > 0 && len(f.unread) == 0 {
		return nil, io.EOF
	}
	if n <= 0 || n > len(f.unread) {
		n = len(f.unread)
	}
	entries, f.unread = f.unread[:n], f.unread[n:]
	return entries, nil
}

func (f *file) Stat() (fs.FileInfo, error) { return f, nil }
func (f *file) Close() error               { return nil }
func (f *file) Name() string               { return f.name }
func (f *file) IsDir() bool                { return f.dir }
func (f *file) Size() int64                { return int64(pageSize) }
func (f *file) ModTime() time.Time         { return time.Time{} }
func (f *file) Sys() any                   { return nil }

func (f *file) Mode() fs.FileMode {
	if f.dir {
		return fs.ModeDir | 0o555
	}
	return 0o444
}
