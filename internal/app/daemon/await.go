package daemon

import (
	"context"
	"time"
)

// awaitGrace is how long work has to notice that its context has ended, so that it
// can clean up and give its own error.
const awaitGrace = 250 * time.Millisecond

// Await returns the result of work, or the cause of ctx if that ends first. It is
// for calls that nothing can interrupt, such as reading from a file system that
// hangs. A result that comes too late is passed to release, unless that is nil.
func Await[T any](ctx context.Context, work func() (T, error), release func(T) error) (T, error) {
	type result struct {
		value T
		err   error
	}
	var none T
	if ctx.Err() != nil {
		return none, context.Cause(ctx)
	}
	results := make(chan result)
	abandoned := make(chan struct{})
	go func() {
		value, err := work()
		select {
		case results <- result{value, err}:
		case <-abandoned:
			if err == nil && release != nil {
				_ = release(value) // it was never used, and the caller has reported the failure
			}
		}
	}()
	select {
	case r := <-results:
		return r.value, r.err
	case <-ctx.Done():
	}
	select {
	case r := <-results:
		return r.value, r.err
	case <-time.After(awaitGrace):
		close(abandoned)
		return none, context.Cause(ctx)
	}
}
