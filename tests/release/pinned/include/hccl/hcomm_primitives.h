#include "../hcomm_primitives.h"
