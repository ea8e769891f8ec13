# `make test-native` tests the native kernels in builds other than the installed one, with warnings as errors.
CSRC := autolayout/implementations/native/csrc
C_FILES := $(wildcard $(CSRC)/*/*.c)
C_HEADERS := $(wildcard $(CSRC)/*/*.h)
C_FLAGS := -std=gnu11 -fPIC -ffp-contract=fast -fno-math-errno -fvisibility=hidden -Wall -Wextra -Werror -Wno-psabi

# Any width runs on any processor. `arm` takes the branches that NEON does.
FLAGS_narrow := -O2 -DLANES=4
FLAGS_arm := -O2 -DLANES=4 -DAS_ON_ARM
FLAGS_wide := -O1 -DLANES=16 -march=native
FLAGS_sanitized := -O1 -g1 -DLANES=8 -march=native -fsanitize=address,undefined -fno-sanitize-recover=all
BUILDS := sanitized wide narrow arm
# The two builds with four lanes run only the tests of single kernels.
TESTS := tests/implementations/native
KERNEL_TESTS := kernels any_strides before_resizing recurrence sparsity live_weights
TESTS_narrow := $(KERNEL_TESTS:%=$(TESTS)/test_%.py) $(TESTS)/training/test_kernels.py
TESTS_arm := $(TESTS_narrow)
# libstdc++ comes with the sanitizer, which otherwise cannot pass on torch's C++ exceptions.
ENVIRONMENT_sanitized = ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$(shell $(CC) -print-file-name=libasan.so) $(shell $(CC) -print-file-name=libstdc++.so.6)"

.PHONY: test-native $(BUILDS:%=test-native-%)

test-native: $(VENV)/.test
	$(MAKE) --jobs=2 --output-sync $(BUILDS:%=test-native-%)

build/native/%.so: $(C_FILES) $(C_HEADERS)
	mkdir -p $(@D)
	$(CC) $(C_FLAGS) $(FLAGS_$*) -shared -o $@ $(C_FILES) -lm

$(BUILDS:%=test-native-%): test-native-%: build/native/%.so
	$(ENVIRONMENT_$*) AUTOLAYOUT_NATIVE=$(abspath $<) OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
		$(BIN)/python -m pytest -q -p no:cacheprovider $(or $(TESTS_$*),$(TESTS))
