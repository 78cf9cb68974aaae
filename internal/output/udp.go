package output

import "errors"

func openUDP(Spec, Env) (Output, error) { return nil, errors.ErrUnsupported }
