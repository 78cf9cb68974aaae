package output

import "errors"

func openPcap(Spec, Env) (Output, error) { return nil, errors.ErrUnsupported }
