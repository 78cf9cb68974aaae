package sendring

import (
	"math/rand/v2"
	"testing"
)

func TestAccountsGetTheirOwnFrames(t *testing.T) {
	const start = 1<<32 - 100
	r := Ring{Frames: make([]Outgoing, 8), Posted: start, Done: start}
	random := rand.New(rand.NewPCG(1, 2))
	var got, want [3]Account // the last stands for no account
	var owners []int
	owner := 2
	for step := range 20000 {
		switch random.IntN(5) {
		case 0, 1:
			owner = random.IntN(3)
			r.Charge([]*Account{&got[0], &got[1], nil}[owner])
		case 2, 3:
			if !r.Full() {
				r.Post(60, NoOffload)
				owners = append(owners, owner)
			}
		default:
			n, sent := random.IntN(len(owners)+1)/(1+step/1000%4), random.IntN(3) > 0
			for _, o := range owners[:n] {
				if sent {
					want[o].Sent++
				} else {
					want[o].Failed++
				}
			}
			owners = owners[n:]
			if sent {
				r.Complete(r.Done + uint32(n))
			} else {
				r.Fail(r.Done + uint32(n))
			}
		}
		got[2] = Account{r.Sent - got[0].Sent - got[1].Sent, r.Failed - got[0].Failed - got[1].Failed}
		if got != want {
			t.Fatalf("step %d: %v, want %v", step, got, want)
		}
	}
}
