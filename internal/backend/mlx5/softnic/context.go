package softnic

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/undo"
)

// A context is an open device file and the objects made through it.
type context struct {
	card     *Card
	async    *eventPipe // nil before GET_CONTEXT
	objects  map[uint32]resource
	remains  map[uint32]resource // handles outlive a removal
	freed    []uint32            // handles to use again, in order
	uars     []*uar
	channels []*eventPipe
	mappings int

	cqeVersion uint8
	devx       bool
	closed     bool
	released   bool
	// excused is set once a destruction was made to fail. What is then busy or
	// left over is no fault of the driver's.
	excused bool
}

// An object is what every resource with a handle has.
type object struct {
	kind  string
	users int
	undo  undo.Stack
}

func (o *object) base() *object { return o }

type resource interface{ base() *object }

type domain struct{ object }

// Open implements [sys.Kernel]. The descriptor means something only to the card.
func (c *Card) Open(path string) (fd int, deviceNumber uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.enter(OpenDevice); err != nil {
		return -1, 0, err
	}
	if c.removed || path != "/dev/infiniband/"+nodeName {
		return -1, 0, unix.ENOENT
	}
	ctx := &context{card: c, objects: map[uint32]resource{}}
	c.lastFD++
	c.files[c.lastFD], c.contexts = ctx, append(c.contexts, ctx)
	nudge(c.wake)
	return c.lastFD, unix.Mkdev(nodeMajor, nodeMinor), nil
}

func (c *Card) closeFile(fd int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	ctx := c.files[fd]
	if ctx == nil {
		return c.answer("close", refuse(unix.EBADF, "descriptor %d is not open", fd))
	}
	delete(c.files, fd)
	ctx.closed = true
	if len(ctx.objects) > 0 && !ctx.excused {
		c.fault("close: the context still has objects (%s)", ctx.inventory())
	}
	if ctx.mappings == 0 {
		ctx.release()
	} else if !ctx.released {
		c.fault("close: a mapping keeps the context, and its rules, alive")
	}
	return nil
}

// release destroys every object, users first, as uverbs_destroy_ufile_hw does.
func (ctx *context) release() {
	if ctx.released {
		return
	}
	ctx.released, ctx.remains = true, maps.Clone(ctx.objects)
	for len(ctx.objects) > 0 {
		for handle, o := range ctx.objects {
			if o.base().users == 0 {
				delete(ctx.objects, handle)
				_ = o.base().undo.Run() // only munmap could fail, and nobody is left to tell
			}
		}
	}
	for _, p := range append(ctx.channels, ctx.async) {
		p.hangUp()
	}
	ctx.card.contexts = without(ctx.card.contexts, ctx)
}

func (ctx *context) inventory() string {
	counts := map[string]int{}
	for _, o := range ctx.objects {
		counts[o.base().kind]++
	}
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%d %s", counts[kind], kind))
	}
	return strings.Join(parts, ", ")
}

// add gives a resource the lowest free handle, and keeps what it uses busy.
func (ctx *context) add(r resource, kind string, uses ...resource) (handle uint32) {
	handle = uint32(len(ctx.objects))
	if len(ctx.freed) > 0 {
		handle = ctx.freed[0]
		ctx.freed = ctx.freed[1:]
	}
	ctx.objects[handle] = r
	r.base().kind = kind
	for _, u := range uses {
		u.base().users++
	}
	r.base().onDestroy(func() {
		for _, u := range uses {
			u.base().users--
		}
	})
	return handle
}

func (o *object) onDestroy(step func()) {
	o.undo.Push(func() error {
		step()
		return nil
	})
}

// errorAfter undoes an object that never got a handle.
func errorAfter(err error, o *object) error {
	_ = o.undo.Run() // it has only unpinned memory that is still mapped
	return err
}

func lookup[R resource](ctx *context, handle uint32) (R, error) {
	r, ok := ctx.objects[handle].(R)
	if ctx.objects[handle] == nil {
		return r, refuse(unix.ENOENT, "no handle %d", handle)
	} else if !ok {
		return r, refuse(unix.EINVAL, "handle %d is not a %T", handle, r)
	}
	return r, nil
}

func (ctx *context) destroy(handle uint32, kind string) error {
	objects := ctx.objects
	if ctx.released {
		objects = ctx.remains
	}
	r := objects[handle]
	switch {
	case r == nil:
		return refuse(unix.ENOENT, "no handle %d", handle)
	case r.base().kind != kind:
		return refuse(unix.EINVAL, "handle %d is no %s", handle, kind)
	case r.base().users > 0 && ctx.excused:
		return unix.EBUSY
	case r.base().users > 0:
		return refuse(unix.EBUSY, "the %s is in use", kind)
	}
	delete(objects, handle)
	at, _ := slices.BinarySearch(ctx.freed, handle)
	ctx.freed = slices.Insert(ctx.freed, at, handle)
	return r.base().undo.Run()
}
