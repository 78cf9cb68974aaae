// Package resolve follows host names in the background.
package resolve

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// The resolver does not tell a record's time to live, so names are polled.
	refreshInterval = 5 * time.Second
	// A name that fails is tried again after this, then twice as long, up to refreshInterval.
	retryInterval = 500 * time.Millisecond
	// lookupTimeout leaves time for a second server, if the first is silent.
	lookupTimeout = 10 * time.Second
	// checkTimeout bounds All.
	checkTimeout = 3 * time.Second
)

var loopback4 = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// A Result is what is known of a name.
type Result struct {
	// Addr is the last address found, which outlasts a failure. It is the zero
	// Addr if there has been none.
	Addr netip.Addr
	// Err is why the last lookup failed.
	Err error
}

// The last label of a name has a letter, so 10.1.2 is a mistake and not a name.
var hostName = regexp.MustCompile(`^([\w-]{1,63}\.)*[\w-]*[a-zA-Z][\w-]*\.?$`)

// IsName reports whether a text has the form of a host name.
func IsName(host string) bool { return hostName.MatchString(host) }

// Static returns the address of a host that needs no lookup.
func Static(host string) (addr netip.Addr, ok bool) {
	if strings.TrimSuffix(host, ".") == "localhost" {
		return loopback4, true
	}
	addr, err := netip.ParseAddr(host)
	return asDestination(addr), err == nil
}

// asDestination reads an unspecified address as loopback, as the kernel does.
func asDestination(addr netip.Addr) netip.Addr {
	switch addr.Unmap() {
	case netip.IPv4Unspecified():
		return loopback4
	case netip.IPv6Unspecified():
		return netip.IPv6Loopback()
	}
	return addr.Unmap()
}

// lookup keeps the current address while the name has it, so that a name with
// several does not move traffic about. Otherwise it takes the lowest, IPv4 first.
func lookup(ctx context.Context, host string, current netip.Addr) Result {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return Result{current, fmt.Errorf("%w; check the name, or give an address", err)}
	}
	for i := range addrs {
		addrs[i] = asDestination(addrs[i])
	}
	lowest := slices.MinFunc(addrs, netip.Addr.Compare)
	if slices.Contains(addrs, current) && current.Is4() == lowest.Is4() {
		return Result{Addr: current}
	}
	return Result{Addr: lowest}
}

// All looks up the hosts that need it, once and side by side.
func All(ctx context.Context, hosts []string) map[string]Result {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	results := map[string]Result{}
	var mu sync.Mutex
	var lookups sync.WaitGroup
	for _, host := range slices.Compact(slices.Sorted(slices.Values(hosts))) {
		if _, ok := Static(host); ok {
			continue
		}
		lookups.Go(func() {
			result := lookup(ctx, host, netip.Addr{})
			mu.Lock()
			defer mu.Unlock()
			results[host] = result
		})
	}
	lookups.Wait()
	return results
}

// A Registry follows each name once, for all who ask. So an output that replaces
// another has its addresses at once, even while DNS is silent. The zero value is
// ready to use.
type Registry struct {
	mu    sync.Mutex // held while followers are notified
	names map[string]*name
}

type name struct {
	followers map[*follower]bool
	result    Result
	stop      context.CancelFunc
}

type follower struct{ notify func(Result) }

// Follow calls notify with a name's first result, and again when its address
// changes or its lookups begin or cease to fail. It never waits for DNS, and nor
// does cancel, after which notify is not called.
func (r *Registry) Follow(host string, notify func(Result)) (cancel func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := r.names[host]
	if n == nil {
		n = r.start(host)
	}
	f := &follower{notify}
	n.followers[f] = true
	if n.result != (Result{}) {
		notify(n.result)
	}
	return sync.OnceFunc(func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(n.followers, f)
		if len(n.followers) == 0 {
			n.stop()
			delete(r.names, host)
		}
	})
}

func (r *Registry) start(host string) *name {
	ctx, stop := context.WithCancel(context.Background())
	n := &name{followers: map[*follower]bool{}, stop: stop}
	if r.names == nil {
		r.names = map[string]*name{}
	}
	r.names[host] = n
	go r.poll(ctx, host, n)
	return n
}

func (r *Registry) poll(ctx context.Context, host string, n *name) {
	var result Result
	backoff := retryInterval
	for {
		result = lookup(ctx, host, result.Addr)
		r.publish(n, result)
		pause := refreshInterval
		if result.Err == nil {
			backoff = retryInterval
		} else {
			pause = backoff
			backoff = min(2*backoff, refreshInterval)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (r *Registry) publish(n *name, result Result) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if result.Addr == n.result.Addr && (result.Err == nil) == (n.result.Err == nil) {
		return
	}
	n.result = result
	for f := range n.followers {
		f.notify(result)
	}
}
