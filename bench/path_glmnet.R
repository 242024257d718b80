# Time glmnet's path: Rscript path_glmnet.R DIRECTORY GROUPED THRESHOLD
# paths.py describes the files in DIRECTORY.
suppressMessages(library(glmnet))
glmnet.control(fdev = 0, devmax = 1)
arguments <- commandArgs(TRUE)
setwd(arguments[1])
read_doubles <- function(name) readBin(name, "double", file.size(name) / 8)
y <- factor(read_doubles("y"))
lambda <- 1 / (read_doubles("Cs") * length(y))
X <- if (file.exists("X")) matrix(read_doubles("X"), length(y)) else as(Matrix::readMM("X.mtx"), "CsparseMatrix")
timings <- c()
while (sum(timings) < 1) {
  start <- Sys.time()
  fit <- suppressWarnings(glmnet(
    X, y, "multinomial", lambda = lambda, standardize = FALSE, thresh = as.numeric(arguments[3]),
    type.multinomial = if (arguments[2] == "True") "grouped" else "ungrouped"
  ))
  timings <- c(timings, as.numeric(Sys.time() - start, units = "secs"))
}
coefs_with_intercept <- sapply(seq_along(fit$beta), function(k) rbind(as.matrix(fit$beta[[k]]), fit$a0[k, ]), simplify = "array")
writeBin(c(min(timings), aperm(coefs_with_intercept, c(1, 3, 2))), "out")
